/* The Gloo back end. Each part goes straight to the rank that needs it, which moves as few bytes as a ring
 * does, in one hop, and lets sums be taken in rank order.
 *
 * Ranks must agree on sizes before Gloo sees them. To save a round trip, an operation's signature travels
 * beside its data, and the data's tag is a hash of the signature: between ranks that disagree no data is ever
 * matched, and the signatures say why. */
#include "base/memory.h"
#include "base/numbers.h"
#include "base/random.h"
#include "worker/collective/backend.h"
#include "worker/collective/common/signature.h"
#include "worker/collective/common/sum.h"
#include "worker/collective/gloo/mesh.h"

#include <stdlib.h>
#include <string.h>

enum { TAG_SIGNATURE, TAG_P2P_SIZE, FIRST_DATA_TAG };

/* Peers' contributions to a sum arrive in rounds, two at a time, so that scratch memory stays small. */
enum { ROUND_BYTES = 1 << 20, MIN_PIECE_BYTES = 16 << 10 };

struct gloo {
    struct mesh *mesh;
    const struct kernel_set *kernels;
    int rank, world_size;
    size_t piece_bytes; /* from one peer in one round */
    char *scratch;      /* [2][world_size][piece_bytes]; our own piece is never touched */
    const void **sources;

    /* The operation under way. */
    const struct operation *operation;
    uint64_t tag;
    struct signature *signatures; /* by rank */
    size_t unchecked;             /* transfers of signatures that are still pending */
};

static uint64_t data_tag(uint64_t a, uint64_t b)
{
    return FIRST_DATA_TAG + (random_bits(random_bits(0, a), b) >> 1);
}

static void begin(struct gloo *gloo, const struct operation *operation)
{
    struct signature *ours = &gloo->signatures[gloo->rank];
    signature_make(ours, operation);
    gloo->operation = operation;
    gloo->tag =
        data_tag(ours->count, (uint64_t)ours->root << 32 | (uint64_t)ours->kind << 16 | (uint64_t)ours->type);

    for (int peer = 0; peer < gloo->world_size; peer++) {
        if (peer != gloo->rank) {
            mesh_receive(gloo->mesh, peer, TAG_SIGNATURE, &gloo->signatures[peer], sizeof *ours);
            mesh_send(gloo->mesh, peer, TAG_SIGNATURE, ours, sizeof *ours);
        }
    }
    gloo->unchecked = mesh_pending(gloo->mesh);
}

/* Waits for all but the newest `keep_pending` transfers, and first for the signatures. */
static enum status wait_for_transfers(struct gloo *gloo, size_t keep_pending, struct error *err)
{
    enum status status = mesh_wait(gloo->mesh, gloo->unchecked, err);
    for (int peer = 0; status == STATUS_OK && gloo->unchecked > 0 && peer < gloo->world_size; peer++)
        status =
            signature_check(&gloo->signatures[gloo->rank], gloo->rank, &gloo->signatures[peer], peer, err);
    gloo->unchecked = 0;
    return status == STATUS_OK ? mesh_wait(gloo->mesh, mesh_pending(gloo->mesh) - keep_pending, err) : status;
}

static char *item_at(const struct gloo *gloo, size_t index)
{
    return (char *)gloo->operation->buffer + index * gloo->operation->type;
}

static void send_items(struct gloo *gloo, int peer, struct range items)
{
    if (peer != gloo->rank && items.count > 0)
        mesh_send(gloo->mesh, peer, gloo->tag, item_at(gloo, items.first),
                  items.count * gloo->operation->type);
}

static void receive_items(struct gloo *gloo, int peer, void *buffer, size_t count)
{
    if (peer != gloo->rank && count > 0)
        mesh_receive(gloo->mesh, peer, gloo->tag, buffer, count * gloo->operation->type);
}

static char *scratch_piece(const struct gloo *gloo, size_t round, int peer)
{
    return gloo->scratch + (round % 2 * (size_t)gloo->world_size + (size_t)peer) * gloo->piece_bytes;
}

static void sum_pieces(struct gloo *gloo, size_t round, struct range ours)
{
    for (int rank = 0; rank < gloo->world_size; rank++)
        gloo->sources[rank] =
            rank == gloo->rank ? item_at(gloo, ours.first) : scratch_piece(gloo, round, rank);
    items_sum(gloo->kernels, gloo->operation, item_at(gloo, ours.first), gloo->sources,
              (size_t)gloo->world_size, ours.count);
}

/* The piece of one rank's part that travels in one round. `items` is the length of the whole buffer. */
static struct range piece_of(const struct gloo *gloo, size_t items, int rank, size_t round)
{
    size_t length = gloo->piece_bytes / gloo->operation->type;
    struct range part = range_split(items, (size_t)rank, (size_t)gloo->world_size);
    return range_overlap(part, (struct range){part.first + round * length, length});
}

/* Returns how many transfers it started. */
static size_t start_round(struct gloo *gloo, size_t items, size_t round)
{
    size_t before = mesh_pending(gloo->mesh);
    for (int i = 1; i < gloo->world_size; i++) {
        int peer = (gloo->rank + i) % gloo->world_size; /* so that all do not begin with rank 0 */
        receive_items(gloo, peer, scratch_piece(gloo, round, peer),
                      piece_of(gloo, items, gloo->rank, round).count);
        send_items(gloo, peer, piece_of(gloo, items, peer, round));
    }
    return mesh_pending(gloo->mesh) - before;
}

static enum status reduce_scatter(struct gloo *gloo, size_t items, struct error *err)
{
    start_round(gloo, items, 0);
    for (size_t round = 0; piece_of(gloo, items, 0, round).count > 0;
         round++) { /* rank 0's part is the longest */
        enum status status = wait_for_transfers(gloo, start_round(gloo, items, round + 1), err);
        if (status != STATUS_OK)
            return status;
        sum_pieces(gloo, round, piece_of(gloo, items, gloo->rank, round));
    }
    return wait_for_transfers(gloo, 0, err);
}

static enum status all_gather(struct gloo *gloo, size_t items, struct error *err)
{
    size_t world = (size_t)gloo->world_size;
    for (int i = 1; i < gloo->world_size; i++) {
        int peer = (gloo->rank + i) % gloo->world_size;
        struct range theirs = range_split(items, (size_t)peer, world);
        receive_items(gloo, peer, item_at(gloo, theirs.first), theirs.count);
        send_items(gloo, peer, range_split(items, (size_t)gloo->rank, world));
    }
    return wait_for_transfers(gloo, 0, err);
}

/* Everyone sends everything to everyone: one hop in place of two. */
static enum status all_reduce_small(struct gloo *gloo, struct error *err)
{
    struct range all = {0, gloo->operation->count};
    for (int peer = 0; peer < gloo->world_size; peer++) {
        receive_items(gloo, peer, scratch_piece(gloo, 0, peer), all.count);
        send_items(gloo, peer, all);
    }

    enum status status = wait_for_transfers(gloo, 0, err);
    if (status == STATUS_OK && all.count > 0)
        sum_pieces(gloo, 0, all);
    return status;
}

static enum status all_reduce(struct gloo *gloo, struct error *err)
{
    size_t items = gloo->operation->count;
    if (items * gloo->operation->type <= MIN_PIECE_BYTES)
        return all_reduce_small(gloo, err);

    enum status status = reduce_scatter(gloo, items, err);
    return status == STATUS_OK ? all_gather(gloo, items, err) : status;
}

static enum status broadcast(struct gloo *gloo, struct error *err)
{
    const struct operation *operation = gloo->operation;
    receive_items(gloo, operation->root, operation->buffer, operation->count);
    for (int peer = 0; gloo->rank == operation->root && peer < gloo->world_size; peer++)
        send_items(gloo, peer, (struct range){0, operation->count});
    return wait_for_transfers(gloo, 0, err);
}

static enum status exchange(struct gloo *gloo, const struct operation *operation, struct error *err)
{
    const struct p2p_op *send = &operation->send, *receive = &operation->receive;
    uint64_t *size_sent = &gloo->signatures[0].count, *size_offered = &gloo->signatures[1].count;
    *size_sent = send->bytes;
    if (receive->peer != NOBODY)
        mesh_receive(gloo->mesh, receive->peer, TAG_P2P_SIZE, size_offered, sizeof *size_offered);
    if (send->peer != NOBODY)
        mesh_send(gloo->mesh, send->peer, TAG_P2P_SIZE, size_sent, sizeof *size_sent);
    size_t sizes = mesh_pending(gloo->mesh);

    if (receive->peer != NOBODY && receive->bytes > 0)
        mesh_receive(gloo->mesh, receive->peer, data_tag(receive->bytes, 0), receive->buffer, receive->bytes);
    if (send->peer != NOBODY && send->bytes > 0)
        mesh_send(gloo->mesh, send->peer, data_tag(send->bytes, 0), send->buffer, send->bytes);

    enum status status = mesh_wait(gloo->mesh, sizes, err);
    if (status == STATUS_OK && receive->peer != NOBODY)
        status = p2p_op_check(receive, gloo->rank, *size_offered, err);
    return status == STATUS_OK ? wait_for_transfers(gloo, 0, err) : status;
}

static enum status run_collective(struct gloo *gloo, const struct operation *operation, struct error *err)
{
    begin(gloo, operation);
    if (operation->kind == OPERATION_REDUCE_SCATTER)
        return reduce_scatter(gloo, operation->count * (size_t)gloo->world_size, err);
    if (operation->kind == OPERATION_ALL_GATHER)
        return all_gather(gloo, operation->count * (size_t)gloo->world_size, err);
    return operation->kind == OPERATION_ALL_REDUCE ? all_reduce(gloo, err) : broadcast(gloo, err);
}

static enum status gloo_run(void *state, const struct operation *operation, struct error *err)
{
    struct gloo *gloo = state;
    enum status status = operation->kind == OPERATION_EXCHANGE ? exchange(gloo, operation, err)
                                                               : run_collective(gloo, operation, err);
    if (status != STATUS_OK)
        mesh_cancel_all(gloo->mesh);
    return status;
}

static size_t scratch_bytes(const struct gloo *gloo)
{
    return 2 * (size_t)gloo->world_size * gloo->piece_bytes;
}

static void gloo_close(void *state)
{
    struct gloo *gloo = state;
    mesh_destroy(gloo->mesh);
    pages_unmap(gloo->scratch, scratch_bytes(gloo));
    free(gloo->signatures);
    free(gloo->sources);
    free(gloo);
}

static enum status gloo_listen(const struct group_config *config, void **state, struct text *address,
                               struct error *err)
{
    size_t world = (size_t)config->world_size;
    struct gloo *gloo = memory_new(1, sizeof *gloo);
    *gloo = (struct gloo){
        .rank = config->rank,
        .world_size = config->world_size,
        .piece_bytes = round_up(ROUND_BYTES / world, MIN_PIECE_BYTES),
        .sources = memory_new(world, sizeof *gloo->sources),
        .signatures = memory_new(world, sizeof *gloo->signatures),
    };

    void *scratch = NULL;
    enum status status = pages_map(scratch_bytes(gloo), &scratch, err);
    gloo->scratch = scratch;
    if (status == STATUS_OK)
        status = kernel_set_choose(&gloo->kernels, err);
    if (status == STATUS_OK)
        status = mesh_listen(config, &gloo->mesh, address, err);
    if (status != STATUS_OK) {
        gloo_close(gloo);
        return status;
    }

    *state = gloo;
    return STATUS_OK;
}

static enum status gloo_connect(void *state, struct address *addresses, struct error *err)
{
    struct gloo *gloo = state;
    return mesh_connect(gloo->mesh, addresses, err);
}

static enum status gloo_check_peers(void *state, struct error *err)
{
    struct gloo *gloo = state;
    return mesh_check(gloo->mesh, err);
}

static void gloo_abort(void *state)
{
    struct gloo *gloo = state;
    mesh_abort(gloo->mesh);
}

const struct backend gloo_backend = {
    .name = "gloo",
    .overlaps = true,
    .listen = gloo_listen,
    .connect = gloo_connect,
    .run = gloo_run,
    .check_peers = gloo_check_peers,
    .abort = gloo_abort,
    .close = gloo_close,
};
