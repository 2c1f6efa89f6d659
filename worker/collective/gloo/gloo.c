/* The back end `gloo`: collectives on the CPU, over TCP. It has the name that PyTorch's users know that by,
 * and does not use the Gloo library. Each part goes straight to the rank that needs it, which moves as few
 * bytes as a ring does, in one hop, and lets sums be taken in rank order.
 *
 * An operation begins with a header each way between the ranks that take part. That finds ranks that
 * disagree, and shows that the peer is receiving. To save a round trip, small data goes right behind its
 * header. */
#include "base/memory.h"
#include "base/numbers.h"
#include "worker/collective/backend.h"
#include "worker/collective/common/signature.h"
#include "worker/collective/common/sum.h"
#include "worker/collective/gloo/mesh.h"

#include <stdlib.h>
#include <string.h>

/* Peers' contributions to a sum arrive in rounds, two at a time, so that scratch memory stays small. */
enum { ROUND_BYTES = 1 << 20, MIN_PIECE_BYTES = MESH_EAGER_BYTES };

struct header {
    struct signature signature;
    uint64_t bytes_sent, bytes_expected; /* by an exchange, between these two ranks */
};

struct gloo {
    struct mesh *mesh;
    const struct kernel_set *kernels;
    int rank, world_size;
    size_t piece_bytes; /* from one peer in one round */
    char *scratch;      /* [2][world_size][piece_bytes]; our own piece is never touched */
    const void **sources;

    /* The operation under way. */
    const struct operation *operation;
    struct header *sent, *received; /* by rank */
    size_t unchecked;               /* transfers of headers that are still pending */
};

static bool takes_part(const struct gloo *gloo, int peer)
{
    const struct operation *operation = gloo->operation;
    return operation->kind == OPERATION_EXCHANGE
               ? peer == operation->send.peer || peer == operation->receive.peer
               : peer != gloo->rank;
}

static void make_header(const struct operation *operation, int peer, struct header *out)
{
    bool is_exchange = operation->kind == OPERATION_EXCHANGE;
    signature_make(&out->signature,
                   is_exchange ? &(struct operation){.kind = OPERATION_EXCHANGE} : operation);
    out->bytes_sent = is_exchange && peer == operation->send.peer ? operation->send.bytes : 0;
    out->bytes_expected = is_exchange && peer == operation->receive.peer ? operation->receive.bytes : 0;
}

static enum status check_header(const struct gloo *gloo, int peer, struct error *err)
{
    const struct header *ours = &gloo->sent[peer], *theirs = &gloo->received[peer];
    enum status status = signature_check(&ours->signature, gloo->rank, &theirs->signature, peer, err);
    if (status == STATUS_OK)
        status = p2p_op_check(&(struct p2p_op){peer, .bytes = ours->bytes_expected}, gloo->rank,
                              theirs->bytes_sent, err);
    if (status == STATUS_OK)
        status = p2p_op_check(&(struct p2p_op){gloo->rank, .bytes = theirs->bytes_expected}, peer,
                              ours->bytes_sent, err);
    return status;
}

static enum status wait_for_headers(struct gloo *gloo, struct error *err)
{
    enum status status = mesh_wait(gloo->mesh, gloo->unchecked, err);
    for (int peer = 0; status == STATUS_OK && gloo->unchecked > 0 && peer < gloo->world_size; peer++)
        if (takes_part(gloo, peer))
            status = check_header(gloo, peer, err);
    gloo->unchecked = 0;
    return status;
}

/* Waits for all but the newest `keep_pending` transfers. */
static enum status wait_for_transfers(struct gloo *gloo, size_t keep_pending, struct error *err)
{
    enum status status = wait_for_headers(gloo, err);
    return status == STATUS_OK ? mesh_wait(gloo->mesh, mesh_pending(gloo->mesh) - keep_pending, err) : status;
}

static enum status begin(struct gloo *gloo, const struct operation *operation, struct error *err)
{
    gloo->operation = operation;
    for (int peer = 0; peer < gloo->world_size; peer++) {
        if (takes_part(gloo, peer)) {
            make_header(operation, peer, &gloo->sent[peer]);
            mesh_receive(gloo->mesh, peer, &gloo->received[peer], sizeof *gloo->received);
            mesh_send(gloo->mesh, peer, &gloo->sent[peer], sizeof *gloo->sent);
        }
    }
    gloo->unchecked = mesh_pending(gloo->mesh);

    /* The sender of an exchange starts at our header, though we may still wait for our other peer's. */
    bool is_exchange = operation->kind == OPERATION_EXCHANGE;
    if (is_exchange && operation->receive.peer != NOBODY)
        mesh_receive(gloo->mesh, operation->receive.peer, operation->receive.buffer,
                     operation->receive.bytes);

    size_t most_bytes = is_exchange ? operation->send.bytes : operation->count * operation->type;
    return most_bytes <= MESH_EAGER_BYTES ? STATUS_OK : wait_for_headers(gloo, err);
}

static char *item_at(const struct gloo *gloo, size_t index)
{
    return (char *)gloo->operation->buffer + index * gloo->operation->type;
}

static void send_items(struct gloo *gloo, int peer, struct range items)
{
    if (peer != gloo->rank && items.count > 0)
        mesh_send(gloo->mesh, peer, item_at(gloo, items.first), items.count * gloo->operation->type);
}

static void receive_items(struct gloo *gloo, int peer, void *buffer, size_t count)
{
    if (peer != gloo->rank && count > 0)
        mesh_receive(gloo->mesh, peer, buffer, count * gloo->operation->type);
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

static bool has_result(const struct gloo *gloo, int rank)
{
    return gloo->operation->kind != OPERATION_REDUCE || gloo->operation->root == rank;
}

static enum status all_gather(struct gloo *gloo, size_t items, struct error *err)
{
    size_t world = (size_t)gloo->world_size;
    for (int i = 1; i < gloo->world_size; i++) {
        int peer = (gloo->rank + i) % gloo->world_size;
        struct range theirs = range_split(items, (size_t)peer, world);
        if (has_result(gloo, gloo->rank))
            receive_items(gloo, peer, item_at(gloo, theirs.first), theirs.count);
        if (has_result(gloo, peer))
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

static enum status exchange(struct gloo *gloo, struct error *err)
{
    const struct p2p_op *send = &gloo->operation->send;
    if (send->peer != NOBODY)
        mesh_send(gloo->mesh, send->peer, send->buffer, send->bytes);
    return wait_for_transfers(gloo, 0, err);
}

static enum status gloo_run(void *state, const struct operation *operation, struct error *err)
{
    struct gloo *gloo = state;
    enum status status = begin(gloo, operation, err);
    if (status != STATUS_OK)
        return status;

    if (operation->kind == OPERATION_EXCHANGE)
        return exchange(gloo, err);
    if (operation->kind == OPERATION_REDUCE_SCATTER)
        return reduce_scatter(gloo, operation->count * (size_t)gloo->world_size, err);
    if (operation->kind == OPERATION_ALL_GATHER)
        return all_gather(gloo, operation->count * (size_t)gloo->world_size, err);
    return operation->kind == OPERATION_BROADCAST ? broadcast(gloo, err) : all_reduce(gloo, err);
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
    free(gloo->received);
    free(gloo->sent);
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
        .sent = memory_new(world, sizeof *gloo->sent),
        .received = memory_new(world, sizeof *gloo->received),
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
