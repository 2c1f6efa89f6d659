/* The shared-memory back end. A rank only ever writes its own buffer, and reads its peers' in place:
 * an operation is "all post where their buffers are; meet; read; meet". A buffer that peers cannot map
 * goes through a scratch segment first. */
#include "base/memory.h"
#include "base/numbers.h"
#include "worker/collective/common/sum.h"
#include "worker/collective/shm/board.h"

#include <stdlib.h>
#include <string.h>

struct shm {
    struct board board;
    const struct kernel_set *kernels;
    unsigned turn; /* which notice is next */
    struct place scratch;
    size_t scratch_size;
    char **buffers;       /* every rank's, in the operation under way */
    const void **sources; /* of one sum */
};

static struct notice *notice_of(struct shm *shm, int rank)
{
    return &shm->board.memory->seats[rank].notices[shm->turn];
}

/* Says where peers find the buffer, having copied it there if it is private. */
static enum status expose(struct shm *shm, const void *buffer, size_t bytes, struct place *out,
                          struct error *err)
{
    if (board_locate(&shm->board, buffer, out))
        return STATUS_OK;

    enum status status = STATUS_OK;
    if (bytes >= shm->scratch_size) {
        shm->scratch_size = size_max(2 * bytes, 1 << 20); /* pages cost nothing until they are touched */
        status = board_allocate(&shm->board, shm->scratch_size, &shm->scratch, err);
    }

    char *copy = NULL;
    if (status == STATUS_OK)
        status = board_resolve(&shm->board, shm->scratch, &copy, err);
    if (status == STATUS_OK && bytes > 0)
        memcpy(copy, buffer, bytes);
    *out = shm->scratch;
    return status;
}

/* Posts our notice, waits for all the others, and checks that they are for the same operation. */
static enum status meet(struct shm *shm, const struct operation *operation, struct error *err)
{
    struct signature *ours = &notice_of(shm, shm->board.rank)->signature;
    signature_make(ours, operation);
    enum status status = board_barrier(&shm->board, err);
    for (int peer = 0; status == STATUS_OK && peer < shm->board.world_size; peer++)
        status = signature_check(ours, shm->board.rank, &notice_of(shm, peer)->signature, peer, err);
    return status;
}

static enum status all_reduce_small(struct shm *shm, const struct operation *operation, struct error *err)
{
    if (operation->count > 0)
        memcpy(notice_of(shm, shm->board.rank)->payload, operation->buffer,
               operation->count * operation->type);
    enum status status = meet(shm, operation, err);
    if (status != STATUS_OK)
        return status;

    for (int rank = 0; rank < shm->board.world_size; rank++)
        shm->sources[rank] = notice_of(shm, rank)->payload;
    items_sum(shm->kernels, operation, operation->buffer, shm->sources, (size_t)shm->board.world_size,
              operation->count);
    return STATUS_OK;
}

/* `items` is the length of the whole buffer, here and below. */
static void sum_own_part(struct shm *shm, const struct operation *operation, size_t items)
{
    size_t type = operation->type;
    size_t world = (size_t)shm->board.world_size;
    struct range part = range_split(items, (size_t)shm->board.rank, world);
    for (size_t rank = 0; rank < world; rank++)
        shm->sources[rank] = shm->buffers[rank] + part.first * type;
    items_sum(shm->kernels, operation, shm->buffers[shm->board.rank] + part.first * type, shm->sources, world,
              part.count);
}

static void fetch(struct shm *shm, int peer, size_t offset, size_t bytes)
{
    char *ours = shm->buffers[shm->board.rank];
    if (shm->buffers[peer] != ours)
        memcpy(ours + offset, shm->buffers[peer] + offset, bytes);
}

static void fetch_other_parts(struct shm *shm, enum item_type type, size_t items)
{
    for (int peer = 0; peer < shm->board.world_size; peer++) {
        struct range part = range_split(items, (size_t)peer, (size_t)shm->board.world_size);
        fetch(shm, peer, part.first * type, part.count * type);
    }
}

static bool all_one_buffer(const struct shm *shm)
{
    for (int rank = 1; rank < shm->board.world_size; rank++)
        if (shm->buffers[rank] != shm->buffers[0])
            return false;
    return true;
}

static enum status combine(struct shm *shm, const struct operation *operation, size_t items,
                           struct error *err)
{
    enum operation_kind kind = operation->kind;
    if (kind == OPERATION_ALL_GATHER && all_one_buffer(shm)) /* meeting was all that it took */
        return STATUS_OK;

    enum status status = STATUS_OK;
    if (kind == OPERATION_REDUCE_SCATTER || kind == OPERATION_ALL_REDUCE)
        sum_own_part(shm, operation, items);
    if (kind == OPERATION_ALL_REDUCE)
        status = board_barrier(&shm->board, err);
    if (status != STATUS_OK)
        return status;

    if (kind == OPERATION_BROADCAST)
        fetch(shm, operation->root, 0, items * operation->type);
    else if (kind != OPERATION_REDUCE_SCATTER)
        fetch_other_parts(shm, operation->type, items);
    return board_barrier(&shm->board, err);
}

static enum status run_in_place(struct shm *shm, const struct operation *operation, struct error *err)
{
    struct board *board = &shm->board;
    bool has_parts = operation->kind == OPERATION_REDUCE_SCATTER || operation->kind == OPERATION_ALL_GATHER;
    size_t items = operation->count * (has_parts ? (size_t)board->world_size : 1),
           bytes = items * operation->type;

    enum status status = expose(shm, operation->buffer, bytes, &notice_of(shm, board->rank)->place, err);
    if (status == STATUS_OK)
        status = meet(shm, operation, err);
    for (int rank = 0; status == STATUS_OK && rank < board->world_size; rank++)
        status = board_resolve(board, notice_of(shm, rank)->place, &shm->buffers[rank], err);
    if (status == STATUS_OK)
        status = combine(shm, operation, items, err);

    if (status == STATUS_OK && shm->buffers[board->rank] != operation->buffer && bytes > 0)
        memcpy(operation->buffer, shm->buffers[board->rank], bytes);
    return status;
}

static enum status receive(struct shm *shm, const struct p2p_op *p2p_op, struct error *err)
{
    struct board *board = &shm->board;
    struct board_seat *sender = &board->memory->seats[p2p_op->peer];
    char *bytes = NULL;

    enum status status = board_await(board, &sender->send_to, board->rank + 1, err);
    if (status == STATUS_OK)
        status = p2p_op_check(p2p_op, board->rank, sender->send_bytes, err);
    if (status == STATUS_OK)
        status = board_resolve(board, sender->send_place, &bytes, err);
    if (status != STATUS_OK)
        return status;

    if (p2p_op->bytes > 0)
        memcpy(p2p_op->buffer, bytes, p2p_op->bytes);
    atomic_store(&sender->send_to, 0);
    event_count_notify(&board->memory->event_count);
    return STATUS_OK;
}

static enum status exchange(struct shm *shm, const struct operation *operation, struct error *err)
{
    struct board *board = &shm->board;
    struct board_seat *seat = &board->memory->seats[board->rank];
    const struct p2p_op *send = &operation->send;

    if (send->peer != NOBODY) {
        enum status status = expose(shm, send->buffer, send->bytes, &seat->send_place, err);
        if (status != STATUS_OK)
            return status;
        seat->send_bytes = send->bytes;
        atomic_store(&seat->send_to, send->peer + 1);
        event_count_notify(&board->memory->event_count);
    }

    enum status status =
        operation->receive.peer == NOBODY ? STATUS_OK : receive(shm, &operation->receive, err);
    return status == STATUS_OK ? board_await(board, &seat->send_to, 0, err) : status;
}

static enum status shm_run(void *link, const struct operation *operation, struct error *err)
{
    struct shm *shm = link;
    if (operation->kind == OPERATION_EXCHANGE)
        return exchange(shm, operation, err);

    shm->turn ^= 1;
    if (operation->kind == OPERATION_ALL_REDUCE && operation->count * operation->type <= NOTICE_PAYLOAD_BYTES)
        return all_reduce_small(shm, operation, err);
    return run_in_place(shm, operation, err);
}

static enum status shm_allocate(void *link, size_t bytes, bool common, void **out, struct error *err)
{
    struct shm *shm = link;
    struct place place = {0};
    enum status status =
        common && shm->board.rank != 0 ? STATUS_OK : board_allocate(&shm->board, bytes, &place, err);
    if (status == STATUS_OK && common)
        status = shm_run(
            shm, &(struct operation){OPERATION_BROADCAST, ITEM_BYTE, &place, .count = sizeof place}, err);

    char *memory = NULL;
    if (status == STATUS_OK)
        status = board_resolve(&shm->board, place, &memory, err);
    *out = memory;
    return status;
}

static void shm_close(void *link)
{
    struct shm *shm = link;
    board_close(&shm->board);
    free(shm->sources);
    free(shm->buffers);
    free(shm);
}

static enum status shm_listen(const struct membership *membership, void **link, struct text *address,
                              struct error *err)
{
    struct shm *shm = memory_new(1, sizeof *shm);
    shm->buffers = memory_new((size_t)membership->world_size, sizeof *shm->buffers);
    shm->sources = memory_new((size_t)membership->world_size, sizeof *shm->sources);

    enum status status = board_listen(&shm->board, membership, address, err);
    if (status == STATUS_OK)
        status = kernel_set_choose(&shm->kernels, err);
    if (status != STATUS_OK) {
        shm_close(shm);
        return status;
    }

    *link = shm;
    return STATUS_OK;
}

static enum status shm_connect(void *link, const struct address *addresses, struct error *err)
{
    struct shm *shm = link;
    return board_connect(&shm->board, addresses, err);
}

static void shm_abort(void *link)
{
    struct shm *shm = link;
    board_abort(&shm->board);
}

const struct backend shm_backend = {
    .name = "shm",
    .listen = shm_listen,
    .connect = shm_connect,
    .run = shm_run,
    .allocate = shm_allocate,
    .abort = shm_abort,
    .close = shm_close,
};
