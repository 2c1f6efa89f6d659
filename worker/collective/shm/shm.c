/* The shared-memory back end. In an operation all ranks publish where their buffers are, pass a barrier,
 * read, and pass another barrier. */
#include "worker/collective/shm/shm.h"

#include "base/memory.h"
#include "worker/collective/common/sum.h"

#include <stdlib.h>
#include <string.h>

static struct op_descriptor *descriptor_of(struct shm *shm, int rank)
{
    return &shm->control.memory->slots[rank].descriptors[shm->parity];
}

/* Says where peers find the buffer, having copied it there if it is private. */
static enum status expose(struct shm *shm, const void *buffer, size_t bytes, struct shared_address *out,
                          struct error *err)
{
    if (control_block_locate(&shm->control, buffer, out))
        return STATUS_OK;

    enum status status = STATUS_OK;
    if (bytes >= shm->scratch_size) {
        shm->scratch_size = size_max(2 * bytes, 1 << 20); /* pages cost nothing until they are touched */
        status = control_block_allocate(&shm->control, shm->scratch_size, &shm->scratch, err);
    }

    char *copy = NULL;
    if (status == STATUS_OK)
        status = control_block_resolve(&shm->control, shm->scratch, &copy, err);
    if (status == STATUS_OK && bytes > 0)
        memcpy(copy, buffer, bytes);
    *out = shm->scratch;
    return status;
}

/* Publishes our descriptor, waits for all the others, and checks that they are for the same operation. */
static enum status publish_and_wait(struct shm *shm, const struct operation *operation, struct error *err)
{
    struct signature *ours = &descriptor_of(shm, shm->control.rank)->signature;
    signature_make(ours, operation);
    enum status status = control_block_barrier(&shm->control, err);
    for (int peer = 0; status == STATUS_OK && peer < shm->control.world_size; peer++)
        status = signature_check(ours, shm->first_rank + shm->control.rank,
                                 &descriptor_of(shm, peer)->signature, shm->first_rank + peer, err);
    return status;
}

static enum status all_reduce_small(struct shm *shm, const struct operation *operation, struct error *err)
{
    shm->parity ^= 1;
    if (operation->count > 0)
        memcpy(descriptor_of(shm, shm->control.rank)->payload, operation->buffer,
               operation->count * operation->type);
    enum status status = publish_and_wait(shm, operation, err);
    if (status != STATUS_OK)
        return status;

    for (int rank = 0; rank < shm->control.world_size; rank++)
        shm->sources[rank] = descriptor_of(shm, rank)->payload;
    items_sum(shm->kernels, operation, operation->buffer, shm->sources, (size_t)shm->control.world_size,
              operation->count);
    return STATUS_OK;
}

void shm_sum_own_part(struct shm *shm, const struct operation *operation, size_t items)
{
    size_t type = operation->type;
    size_t world = (size_t)shm->control.world_size;
    struct range part = range_split(items, (size_t)shm->control.rank, world);
    for (size_t rank = 0; rank < world; rank++)
        shm->sources[rank] = shm->buffers[rank] + part.first * type;
    items_sum(shm->kernels, operation, shm->buffers[shm->control.rank] + part.first * type, shm->sources,
              world, part.count);
}

void shm_fetch(struct shm *shm, int peer, enum item_type type, struct range items)
{
    char *ours = shm->buffers[shm->control.rank];
    if (shm->buffers[peer] != ours)
        memcpy(ours + items.first * type, shm->buffers[peer] + items.first * type, items.count * type);
}

void shm_fetch_other_parts(struct shm *shm, enum item_type type, size_t items)
{
    for (int peer = 0; peer < shm->control.world_size; peer++)
        shm_fetch(shm, peer, type, range_split(items, (size_t)peer, (size_t)shm->control.world_size));
}

static bool all_one_buffer(const struct shm *shm)
{
    for (int rank = 1; rank < shm->control.world_size; rank++)
        if (shm->buffers[rank] != shm->buffers[0])
            return false;
    return true;
}

static bool has_result(const struct shm *shm, const struct operation *operation)
{
    return operation->kind != OPERATION_REDUCE || operation->root == shm->control.rank;
}

static enum status combine(struct shm *shm, const struct operation *operation, size_t items,
                           struct error *err)
{
    enum operation_kind kind = operation->kind;
    if (kind == OPERATION_ALL_GATHER && all_one_buffer(shm)) /* the barrier was enough */
        return STATUS_OK;

    enum status status = STATUS_OK;
    bool shares_sums = kind == OPERATION_ALL_REDUCE || kind == OPERATION_REDUCE;
    if (kind == OPERATION_REDUCE_SCATTER || shares_sums)
        shm_sum_own_part(shm, operation, items);
    if (shares_sums)
        status = control_block_barrier(&shm->control, err);
    if (status != STATUS_OK)
        return status;

    if (kind == OPERATION_BROADCAST)
        shm_fetch(shm, operation->root, operation->type, (struct range){0, items});
    else if (kind != OPERATION_REDUCE_SCATTER && has_result(shm, operation))
        shm_fetch_other_parts(shm, operation->type, items);
    return control_block_barrier(&shm->control, err);
}

enum status shm_begin(struct shm *shm, const struct operation *operation, size_t items, struct error *err)
{
    struct control_block *control = &shm->control;
    shm->parity ^= 1;
    enum status status = expose(shm, operation->buffer, items * operation->type,
                                &descriptor_of(shm, control->rank)->address, err);
    if (status == STATUS_OK)
        status = publish_and_wait(shm, operation, err);
    for (int rank = 0; status == STATUS_OK && rank < control->world_size; rank++)
        status = control_block_resolve(control, descriptor_of(shm, rank)->address, &shm->buffers[rank], err);
    return status;
}

void shm_copy_back(const struct shm *shm, const struct operation *operation, size_t items)
{
    if (shm->buffers[shm->control.rank] != operation->buffer && items > 0)
        memcpy(operation->buffer, shm->buffers[shm->control.rank], items * operation->type);
}

static enum status run_in_place(struct shm *shm, const struct operation *operation, struct error *err)
{
    size_t items = operation_items(operation, (size_t)shm->control.world_size);
    enum status status = shm_begin(shm, operation, items, err);
    if (status == STATUS_OK)
        status = combine(shm, operation, items, err);
    if (status == STATUS_OK && has_result(shm, operation))
        shm_copy_back(shm, operation, items);
    return status;
}

static enum status receive(struct shm *shm, const struct p2p_op *op, struct error *err)
{
    struct control_block *control = &shm->control;
    struct rank_slot *sender = &control->memory->slots[op->peer];
    char *bytes = NULL;

    enum status status = control_block_await(control, &sender->send_to, control->rank + 1, err);
    if (status == STATUS_OK)
        status = p2p_op_check(op, control->rank, sender->send_bytes, err);
    if (status == STATUS_OK)
        status = control_block_resolve(control, sender->send_address, &bytes, err);
    if (status != STATUS_OK)
        return status;

    if (op->bytes > 0)
        memcpy(op->buffer, bytes, op->bytes);
    atomic_store(&sender->send_to, 0);
    event_count_notify(&control->memory->event_count);
    return STATUS_OK;
}

static enum status exchange(struct shm *shm, const struct operation *operation, struct error *err)
{
    struct control_block *control = &shm->control;
    struct rank_slot *slot = &control->memory->slots[control->rank];
    const struct p2p_op *send = &operation->send;

    if (send->peer != NOBODY) {
        enum status status = expose(shm, send->buffer, send->bytes, &slot->send_address, err);
        if (status != STATUS_OK)
            return status;
        slot->send_bytes = send->bytes;
        atomic_store(&slot->send_to, send->peer + 1);
        event_count_notify(&control->memory->event_count);
    }

    enum status status =
        operation->receive.peer == NOBODY ? STATUS_OK : receive(shm, &operation->receive, err);
    return status == STATUS_OK ? control_block_await(control, &slot->send_to, 0, err) : status;
}

static enum status shm_run(void *state, const struct operation *operation, struct error *err)
{
    struct shm *shm = state;
    if (operation->kind == OPERATION_EXCHANGE)
        return exchange(shm, operation, err);

    if (operation->kind == OPERATION_ALL_REDUCE && operation->count * operation->type <= INLINE_PAYLOAD_BYTES)
        return all_reduce_small(shm, operation, err);
    return run_in_place(shm, operation, err);
}

static enum status shm_allocate(void *state, size_t bytes, bool common, void **out, struct error *err)
{
    struct shm *shm = state;
    struct shared_address address = {0};
    enum status status = common && shm->control.rank != 0
                             ? STATUS_OK
                             : control_block_allocate(&shm->control, bytes, &address, err);
    if (status == STATUS_OK && common)
        status = shm_run(
            shm, &(struct operation){OPERATION_BROADCAST, ITEM_BYTE, &address, .count = sizeof address}, err);

    char *memory = NULL;
    if (status == STATUS_OK)
        status = control_block_resolve(&shm->control, address, &memory, err);
    *out = memory;
    return status;
}

static void shm_release(void *state, void *memory)
{
    struct shm *shm = state;
    control_block_release(&shm->control, memory);
}

static void shm_close(void *state)
{
    struct shm *shm = state;
    control_block_close(&shm->control);
    free(shm->sources);
    free(shm->buffers);
    free(shm);
}

static enum status shm_listen(const struct group_config *config, void **state, struct text *address,
                              struct error *err)
{
    struct shm *shm = memory_new(1, sizeof *shm);
    shm->buffers = memory_new((size_t)config->world_size, sizeof *shm->buffers);
    shm->sources = memory_new((size_t)config->world_size, sizeof *shm->sources);

    enum status status = control_block_listen(&shm->control, config, address, err);
    if (status == STATUS_OK)
        status = kernel_set_choose(&shm->kernels, err);
    if (status != STATUS_OK) {
        shm_close(shm);
        return status;
    }

    *state = shm;
    return STATUS_OK;
}

static enum status shm_connect(void *state, struct address *addresses, struct error *err)
{
    struct shm *shm = state;
    return control_block_connect(&shm->control, addresses, err);
}

static void shm_abort(void *state)
{
    struct shm *shm = state;
    control_block_abort(&shm->control);
}

const struct backend shm_backend = {
    .name = "shm",
    .listen = shm_listen,
    .connect = shm_connect,
    .run = shm_run,
    .allocate = shm_allocate,
    .release = shm_release,
    .abort = shm_abort,
    .close = shm_close,
};
