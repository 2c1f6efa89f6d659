/* The back end `gloo`: collectives on the CPU, over TCP. It has the name that PyTorch's users know that by,
 * and does not use the Gloo library.
 *
 * The ranks that make a collective are its members, and lie on a circle. Up to RADIX of them send each part
 * straight to the member that needs it. That moves as few bytes as a ring does, in one hop, and lets sums be
 * taken in rank order. More use Bruck's algorithm, which moves as few: in each round a member talks with
 * those at multiples of a stride, and the strides are the powers of RADIX. So its connections grow only with
 * the logarithm of their number.
 *
 * An operation begins with a header each way between such neighbours. That finds ranks that disagree, and
 * shows that all are receiving. To save a round trip, small data goes right behind its header. */
#include "worker/collective/gloo/gloo.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/collective/common/signature.h"
#include "worker/collective/common/sum.h"
#include "worker/collective/gloo/mesh.h"

#include <stdlib.h>
#include <string.h>

/* Contributions to a sum arrive in pieces, two from each neighbour at a time, so that they stay in the cache.
 */
enum { RADIX = 8, SCRATCH_BYTES = 2 << 20 };

struct header {
    struct signature signature;
    uint64_t bytes_sent, bytes_expected; /* by an exchange, between these two ranks */
};

struct gloo {
    struct mesh *mesh;
    const struct kernel_set *kernels;
    int rank, world_size;
    int *members; /* their ranks, and then the world size */
    size_t member_count, self;

    size_t piece_bytes;
    char *scratch; /* [neighbours][2][piece_bytes], or a small all-reduce's [member_count] */
    size_t scratch_bytes;
    const void **sources;

    /* The operation under way. */
    const struct operation *operation;
    struct header *sent, *received; /* by rank */
    int unchecked[2 * RADIX];       /* the peers whose headers are still on their way */
    size_t unchecked_count;
};

/* The circle */

static size_t ahead(const struct gloo *gloo, size_t distance)
{
    return (gloo->self + distance) % gloo->member_count;
}

static size_t behind(const struct gloo *gloo, size_t distance)
{
    return (gloo->self + gloo->member_count - distance) % gloo->member_count;
}

/* The distances of a round's neighbours are the multiples of its stride, below this. */
static size_t reach_of(const struct gloo *gloo, size_t stride)
{
    return size_min(RADIX * stride, gloo->member_count);
}

static bool is_one_round(const struct gloo *gloo)
{
    return gloo->member_count <= RADIX;
}

/* Headers */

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

static void start_headers(struct gloo *gloo, int peer)
{
    bool is_started = peer == NOBODY;
    for (size_t i = 0; i < gloo->unchecked_count; i++)
        is_started |= gloo->unchecked[i] == peer;
    if (is_started)
        return;

    gloo->unchecked[gloo->unchecked_count++] = peer;
    make_header(gloo->operation, peer, &gloo->sent[peer]);
    mesh_receive(gloo->mesh, peer, &gloo->received[peer], sizeof *gloo->received);
    mesh_send(gloo->mesh, peer, &gloo->sent[peer], sizeof *gloo->sent);
}

static enum status wait_for_headers(struct gloo *gloo, struct error *err)
{
    enum status status = mesh_wait(gloo->mesh, 2 * gloo->unchecked_count, err);
    for (size_t i = 0; status == STATUS_OK && i < gloo->unchecked_count; i++)
        status = check_header(gloo, gloo->unchecked[i], err);
    gloo->unchecked_count = 0;
    return status;
}

/* Waits for all but the newest `keep_pending` transfers. */
static enum status wait_for_transfers(struct gloo *gloo, size_t keep_pending, struct error *err)
{
    enum status status = wait_for_headers(gloo, err);
    return status == STATUS_OK ? mesh_wait(gloo->mesh, mesh_pending(gloo->mesh) - keep_pending, err) : status;
}

static enum status begin_collective(struct gloo *gloo, struct error *err)
{
    bool is_eager = is_one_round(gloo) && gloo->operation->count * gloo->operation->type <= MESH_EAGER_BYTES;
    enum status status = STATUS_OK;
    for (size_t stride = 1; status == STATUS_OK && stride < gloo->member_count; stride *= RADIX) {
        for (size_t distance = stride; distance < reach_of(gloo, stride); distance += stride) {
            start_headers(gloo, gloo->members[ahead(gloo, distance)]);
            start_headers(gloo, gloo->members[behind(gloo, distance)]);
        }
        status = is_eager ? STATUS_OK : wait_for_headers(gloo, err);
    }
    return status;
}

/* Parts */

struct span {
    char *data;
    size_t bytes;
};

static bool stands_for(const struct gloo *gloo, size_t member, int rank)
{
    return gloo->members[member] <= rank && rank < gloo->members[member + 1];
}

static bool is_small_all_reduce(const struct operation *operation)
{
    return operation->kind == OPERATION_ALL_REDUCE && operation->count * operation->type <= MESH_EAGER_BYTES;
}

/* What a member gets the sum of, or gives to the others. */
static struct span part_of(const struct gloo *gloo, size_t member)
{
    const struct operation *operation = gloo->operation;
    size_t world = (size_t)gloo->world_size, items = operation_items(operation, world),
           size = operation->type;
    if (operation->kind == OPERATION_BROADCAST)
        return (struct span){operation->buffer, stands_for(gloo, member, operation->root) ? items * size : 0};
    if (is_small_all_reduce(operation))
        return (struct span){gloo->scratch + member * items * size, items * size};

    size_t first = range_split(items, (size_t)gloo->members[member], world).first;
    struct range last = range_split(items, (size_t)gloo->members[member + 1] - 1, world);
    return (struct span){(char *)operation->buffer + first * size, (last.first + last.count - first) * size};
}

static void send_to(struct gloo *gloo, size_t member, struct span span)
{
    if (span.bytes > 0)
        mesh_send(gloo->mesh, gloo->members[member], span.data, span.bytes);
}

static void receive_from(struct gloo *gloo, size_t member, struct span span)
{
    if (span.bytes > 0)
        mesh_receive(gloo->mesh, gloo->members[member], span.data, span.bytes);
}

/* Reducing */

/* In a step, each member adds its neighbours' sums so far to its own, for the part `offset` places ahead. */
struct step {
    size_t stride, offset;
    size_t neighbours;
};

static struct span piece_of(const struct gloo *gloo, size_t member, size_t piece)
{
    struct span part = part_of(gloo, member);
    size_t start = size_min(part.bytes, piece * gloo->piece_bytes);
    return (struct span){part.data + start, size_min(gloo->piece_bytes, part.bytes - start)};
}

static char *scratch_for(const struct gloo *gloo, size_t piece, size_t neighbour)
{
    return gloo->scratch + (2 * neighbour + piece % 2) * gloo->piece_bytes;
}

/* Returns how many transfers it started. */
static size_t start_piece(struct gloo *gloo, struct step step, size_t piece)
{
    size_t before = mesh_pending(gloo->mesh), bytes = piece_of(gloo, ahead(gloo, step.offset), piece).bytes;
    for (size_t i = 0; i < step.neighbours; i++) {
        size_t distance = (i + 1) * step.stride;
        receive_from(gloo, behind(gloo, distance), (struct span){scratch_for(gloo, piece, i), bytes});
        send_to(gloo, ahead(gloo, distance), piece_of(gloo, ahead(gloo, distance + step.offset), piece));
    }
    return mesh_pending(gloo->mesh) - before;
}

/* In the order of the members. */
static void sum_piece(struct gloo *gloo, struct step step, size_t piece)
{
    struct span ours = piece_of(gloo, ahead(gloo, step.offset), piece);
    size_t count = step.neighbours + 1, before_us = size_min(step.neighbours, gloo->self / step.stride);
    gloo->sources[before_us] = ours.data;
    for (size_t i = 0; i < step.neighbours; i++)
        gloo->sources[(before_us + count - 1 - i) % count] = scratch_for(gloo, piece, i);
    items_sum(gloo->kernels, gloo->operation, ours.data, gloo->sources, count,
              ours.bytes / gloo->operation->type);
}

static enum status reduce_step(struct gloo *gloo, struct step step, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t piece = 0, started = start_piece(gloo, step, 0); status == STATUS_OK && started > 0;
         piece++) {
        started = start_piece(gloo, step, piece + 1);
        status = wait_for_transfers(gloo, started, err);
        if (status == STATUS_OK)
            sum_piece(gloo, step, piece);
    }
    return status;
}

static enum status reduce_scatter(struct gloo *gloo, struct error *err)
{
    size_t stride = 1;
    while (stride * RADIX < gloo->member_count)
        stride *= RADIX;

    enum status status = STATUS_OK;
    for (; stride > 0; stride /= RADIX)
        for (size_t offset = 0; status == STATUS_OK && offset < stride; offset++)
            status = reduce_step(
                gloo, (struct step){stride, offset, (reach_of(gloo, stride) - 1 - offset) / stride}, err);
    return status == STATUS_OK ? wait_for_transfers(gloo, 0, err) : status;
}

/* Gathering */

/* In a larger group, the others pass parts on. */
static bool needs_parts(const struct gloo *gloo, size_t member)
{
    const struct operation *operation = gloo->operation;
    return operation->kind != OPERATION_REDUCE || !is_one_round(gloo) ||
           stands_for(gloo, member, operation->root);
}

/* Before each round, a member has the parts up to a stride ahead of it. */
static enum status all_gather(struct gloo *gloo, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t stride = 1; status == STATUS_OK && stride < gloo->member_count; stride *= RADIX) {
        for (size_t place = stride; place < reach_of(gloo, stride); place++) {
            size_t offset = place % stride, distance = place - offset;
            if (needs_parts(gloo, gloo->self))
                receive_from(gloo, ahead(gloo, distance), part_of(gloo, ahead(gloo, place)));
            if (needs_parts(gloo, behind(gloo, distance)))
                send_to(gloo, behind(gloo, distance), part_of(gloo, ahead(gloo, offset)));
        }
        status = wait_for_transfers(gloo, 0, err);
    }
    return status;
}

/* Everyone gets everything, and adds it up: half the hops. */
static enum status all_reduce_small(struct gloo *gloo, struct error *err)
{
    const struct operation *operation = gloo->operation;
    struct span ours = part_of(gloo, gloo->self);
    if (ours.bytes > 0)
        memcpy(ours.data, operation->buffer, ours.bytes);
    enum status status = all_gather(gloo, err);
    if (status != STATUS_OK)
        return status;

    for (size_t member = 0; member < gloo->member_count; member++)
        gloo->sources[member] = part_of(gloo, member).data;
    items_sum(gloo->kernels, operation, operation->buffer, gloo->sources, gloo->member_count,
              operation->count);
    return STATUS_OK;
}

/* Operations */

static enum status run_collective(struct gloo *gloo, struct error *err)
{
    enum operation_kind kind = gloo->operation->kind;
    enum status status = begin_collective(gloo, err);
    if (status == STATUS_OK && is_small_all_reduce(gloo->operation))
        return all_reduce_small(gloo, err);
    if (status == STATUS_OK && kind != OPERATION_ALL_GATHER && kind != OPERATION_BROADCAST)
        status = reduce_scatter(gloo, err);
    return status == STATUS_OK && kind != OPERATION_REDUCE_SCATTER ? all_gather(gloo, err) : status;
}

static enum status exchange(struct gloo *gloo, struct error *err)
{
    struct p2p_op send = gloo->operation->send, receive = gloo->operation->receive;
    enum status status = mesh_link(gloo->mesh, send.peer, receive.peer, err);
    if (status != STATUS_OK)
        return status;

    /* Our sender starts at our header, though we may still wait for our other peer's. */
    start_headers(gloo, send.peer);
    start_headers(gloo, receive.peer);
    if (receive.peer != NOBODY)
        mesh_receive(gloo->mesh, receive.peer, receive.buffer, receive.bytes);
    if (send.bytes > MESH_EAGER_BYTES)
        status = wait_for_headers(gloo, err);
    if (status == STATUS_OK && send.peer != NOBODY)
        mesh_send(gloo->mesh, send.peer, send.buffer, send.bytes);
    return status == STATUS_OK ? wait_for_transfers(gloo, 0, err) : status;
}

static enum status gloo_run(void *state, const struct operation *operation, struct error *err)
{
    struct gloo *gloo = state;
    gloo->operation = operation;
    return operation->kind == OPERATION_EXCHANGE ? exchange(gloo, err) : run_collective(gloo, err);
}

static bool gloo_sums_in_rank_order(const void *state)
{
    return is_one_round(state);
}

/* The beginning and the end */

static void gloo_close(void *state)
{
    struct gloo *gloo = state;
    mesh_destroy(gloo->mesh);
    pages_unmap(gloo->scratch, gloo->scratch_bytes);
    free(gloo->received);
    free(gloo->sent);
    free(gloo->sources);
    free(gloo->members);
    free(gloo);
}

enum status gloo_listen_with_leaders(const struct group_config *config, int *leaders, size_t count,
                                     struct gloo **out, struct text *address, struct error *err)
{
    size_t world = (size_t)config->world_size;
    struct gloo *gloo = memory_new(1, sizeof *gloo);
    *gloo = (struct gloo){
        .rank = config->rank,
        .world_size = config->world_size,
        .members = leaders,
        .member_count = count,
        .piece_bytes =
            SCRATCH_BYTES / 2 / size_max(1, size_min(count, RADIX)) / MESH_EAGER_BYTES * MESH_EAGER_BYTES,
        .scratch_bytes = size_max(SCRATCH_BYTES, count * MESH_EAGER_BYTES),
        .sources = memory_new(count, sizeof *gloo->sources),
        .sent = memory_new(world, sizeof *gloo->sent),
        .received = memory_new(world, sizeof *gloo->received),
    };
    while (!stands_for(gloo, gloo->self, gloo->rank))
        gloo->self++;

    void *scratch = NULL;
    enum status status = pages_map(gloo->scratch_bytes, &scratch, err);
    gloo->scratch = scratch;
    if (status == STATUS_OK)
        status = kernel_set_choose(&gloo->kernels, err);
    if (status == STATUS_OK)
        status = mesh_listen(config, &gloo->mesh, address, err);
    if (status != STATUS_OK) {
        gloo_close(gloo);
        return status;
    }

    *out = gloo;
    return STATUS_OK;
}

static enum status gloo_listen(const struct group_config *config, void **state, struct text *address,
                               struct error *err)
{
    int *ranks = memory_new((size_t)config->world_size + 1, sizeof *ranks);
    for (int rank = 0; rank <= config->world_size; rank++)
        ranks[rank] = rank;

    struct gloo *gloo = NULL;
    enum status status =
        gloo_listen_with_leaders(config, ranks, (size_t)config->world_size, &gloo, address, err);
    *state = gloo;
    return status;
}

/* A small group links all its ranks, so that the scheduler learns at once who cannot reach whom. */
static enum status gloo_connect(void *state, struct address *addresses, struct error *err)
{
    struct gloo *gloo = state;
    bool *is_needed = memory_new((size_t)gloo->world_size, sizeof *is_needed);
    for (int peer = 0; gloo->world_size <= RADIX && peer < gloo->world_size; peer++)
        is_needed[peer] = true;
    for (size_t stride = 1; gloo->members[gloo->self] == gloo->rank && stride < gloo->member_count;
         stride *= RADIX)
        for (size_t distance = stride; distance < reach_of(gloo, stride); distance += stride)
            is_needed[gloo->members[ahead(gloo, distance)]] =
                is_needed[gloo->members[behind(gloo, distance)]] = true;

    enum status status = mesh_connect(gloo->mesh, addresses, is_needed, err);
    free(is_needed);
    return status;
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
    .sums_in_rank_order = gloo_sums_in_rank_order,
    .check_peers = gloo_check_peers,
    .abort = gloo_abort,
    .close = gloo_close,
};
