/* The NCCL back end, part of the CUDA module. Operations run on a stream of their own: each waits, through
 * an event, for the kernels queued before it, and later kernels wait for it only when told to. */
#include "base/memory.h"
#include "worker/collective/device_backend.h"
#include "worker/collective/nccl/communicator.h"
#include "worker/device/cuda/cuda.h"

#include <stdlib.h>
#include <string.h>

/* The events are a ring. Waiting for one that has been reused waits for a later operation, which is safe. */
enum { DONE_EVENTS = 64 };

struct nccl {
    struct cuda *cuda;
    int rank, world_size;
    struct communicator *communicator;
    cudaStream_t stream;
    cudaEvent_t ready, done[DONE_EVENTS];
    uint64_t queued, drained;

    /* Pinned. The stream sets it while it is inside NCCL, so another thread can tell a GPU that waits for its
     * peers from one that is stuck, with no call that the driver might block. */
    volatile char *is_running;
};

/* Launching */

struct launch {
    const struct nccl *nccl;
    const struct operation *operations;
    size_t count;
};

static bool is_going_well(ncclResult_t result)
{
    return result == ncclSuccess || result == ncclInProgress;
}

static ncclResult_t call_exchange(const struct p2p_op *send, const struct p2p_op *receive, ncclComm_t handle,
                                  cudaStream_t stream)
{
    ncclResult_t result = send->peer == NOBODY
                              ? ncclSuccess
                              : ncclSend(send->buffer, send->bytes, ncclUint8, send->peer, handle, stream);
    return receive->peer == NOBODY || !is_going_well(result)
               ? result
               : ncclRecv(receive->buffer, receive->bytes, ncclUint8, receive->peer, handle, stream);
}

static ncclResult_t call(const struct nccl *nccl, const struct operation *operation, ncclComm_t handle)
{
    if (operation->kind == OPERATION_EXCHANGE)
        return call_exchange(&operation->send, &operation->receive, handle, nccl->stream);

    ncclDataType_t type = operation->type == ITEM_FLOAT             ? ncclFloat32
                          : operation->type == ITEM_DOUBLE          ? ncclFloat64
                          : operation->type == ITEM_BYTE            ? ncclUint8
                          : operation->half_type == TROUPE_BFLOAT16 ? ncclBfloat16
                                                                    : ncclFloat16;
    size_t count = operation->count;
    char *whole = operation->buffer;
    char *ours = whole + (size_t)nccl->rank * count * operation->type; /* NCCL's "in place" */
    if (operation->kind == OPERATION_REDUCE_SCATTER)
        return ncclReduceScatter(whole, ours, count, type, ncclSum, handle, nccl->stream);
    if (operation->kind == OPERATION_ALL_GATHER)
        return ncclAllGather(ours, whole, count, type, handle, nccl->stream);
    if (operation->kind == OPERATION_ALL_REDUCE)
        return ncclAllReduce(whole, whole, count, type, ncclSum, handle, nccl->stream);
    if (operation->kind == OPERATION_REDUCE)
        return ncclReduce(whole, whole, count, type, ncclSum, operation->root, handle, nccl->stream);
    return ncclBroadcast(whole, whole, count, type, operation->root, handle, nccl->stream);
}

static ncclResult_t call_all(ncclComm_t handle, const void *context)
{
    const struct launch *launch = context;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < launch->count && is_going_well(result); i++)
        result = call(launch->nccl, &launch->operations[i], handle);
    return result;
}

/* Whatever NCCL says, the cause may be that our own GPU has failed. */
static enum status explain(struct nccl *nccl, enum status status, struct error *err)
{
    if (status != STATUS_OK && cuda_check_device(&nccl->cuda->device, err) != STATUS_OK)
        return STATUS_DEVICE_FAULT;
    return status == STATUS_OK ? cuda_status(nccl->cuda, err) : status;
}

static void mark_running(struct nccl *nccl, bool is_running)
{
    cuda_check(nccl->cuda, cudaMemsetAsync((char *)nccl->is_running, is_running, 1, nccl->stream),
               "start a collective");
}

static enum status nccl_enqueue(void *state, const struct operation *operations, size_t count,
                                uint64_t *ticket, struct error *err)
{
    struct nccl *nccl = state;
    struct cuda *cuda = nccl->cuda;
    cuda_check(cuda, cudaEventRecord(nccl->ready, cuda->compute), "start a collective");
    cuda_check(cuda, cudaStreamWaitEvent(nccl->stream, nccl->ready, 0), "start a collective");
    mark_running(nccl, true);

    enum status status = cuda_status(cuda, err);
    if (status == STATUS_OK)
        status =
            communicator_launch(nccl->communicator, call_all, &(struct launch){nccl, operations, count}, err);

    *ticket = ++nccl->queued;
    mark_running(nccl, false);
    cuda_check(cuda, cudaEventRecord(nccl->done[*ticket % DONE_EVENTS], nccl->stream), "start a collective");
    return explain(nccl, status, err);
}

/* Waiting */

static void nccl_await(void *state, uint64_t ticket)
{
    struct nccl *nccl = state;
    cuda_check(nccl->cuda, cudaStreamWaitEvent(nccl->cuda->compute, nccl->done[ticket % DONE_EVENTS], 0),
               "wait for a collective");
}

static void wait_for_stream(struct nccl *nccl)
{
    if (nccl->drained < nccl->queued)
        cuda_check(nccl->cuda, cudaStreamSynchronize(nccl->stream), "run queued work");
    nccl->drained = nccl->queued;
}

static enum status nccl_drain(void *state, struct error *err)
{
    struct nccl *nccl = state;
    wait_for_stream(nccl);
    return explain(nccl, communicator_status(nccl->communicator, err), err);
}

static bool nccl_is_running(const void *state)
{
    return *((const struct nccl *)state)->is_running;
}

/* The beginning and the end */

static void nccl_abort(void *state)
{
    communicator_request_abort(((struct nccl *)state)->communicator);
}

static void nccl_retire(void *state)
{
    struct nccl *nccl = state;
    communicator_abort(nccl->communicator);
    wait_for_stream(nccl);
}

static void nccl_close(void *state)
{
    struct nccl *nccl = state;
    nccl_retire(nccl);
    communicator_destroy(nccl->communicator);
    for (size_t i = 0; i < DONE_EVENTS && nccl->done[i]; i++)
        cudaEventDestroy(nccl->done[i]);
    if (nccl->ready)
        cudaEventDestroy(nccl->ready);
    if (nccl->stream)
        cudaStreamDestroy(nccl->stream);
    cudaFreeHost((char *)nccl->is_running);
    free(nccl);
}

/* At the highest priority, so that a collective, on which peers wait, is not queued behind backward. */
static enum status create_stream(struct nccl *nccl, struct error *err)
{
    struct cuda *cuda = nccl->cuda;
    int least = 0, greatest = 0;
    cuda_check(cuda, cudaDeviceGetStreamPriorityRange(&least, &greatest), "create a stream");
    cuda_check(cuda, cudaStreamCreateWithPriority(&nccl->stream, cudaStreamNonBlocking, greatest),
               "create a stream");
    cuda_check(cuda, cudaEventCreateWithFlags(&nccl->ready, cudaEventDisableTiming), "create an event");
    for (size_t i = 0; i < DONE_EVENTS; i++)
        cuda_check(cuda, cudaEventCreateWithFlags(&nccl->done[i], cudaEventDisableTiming), "create an event");

    void *flag = NULL;
    cuda_check(cuda, cudaMallocHost(&flag, 1), "allocate pinned memory");
    nccl->is_running = flag ? memset(flag, 0, 1) : NULL;
    return cuda_status(cuda, err);
}

/* Rank 0's address is the unique id. */
static enum status nccl_listen(const struct group_config *config, void **state, struct text *address,
                               struct error *err)
{
    if (config->device->ops != &cuda_device)
        return error_set(err, STATUS_INVALID, "needs device: cuda");

    struct nccl *nccl = memory_new(1, sizeof *nccl);
    nccl->cuda = cuda_of(config->device);
    nccl->rank = config->rank;
    nccl->world_size = config->world_size;
    nccl->communicator = communicator_create(nccl->cuda->index, config->timeout_ms);

    enum status status = create_stream(nccl, err);
    if (status == STATUS_OK && nccl->rank == 0)
        status = communicator_make_id(nccl->communicator, text_extend(address, sizeof(ncclUniqueId)), err);
    if (status != STATUS_OK) {
        nccl_close(nccl);
        return status;
    }

    *state = nccl;
    return STATUS_OK;
}

static enum status nccl_connect(void *state, const struct address *addresses, struct error *err)
{
    struct nccl *nccl = state;
    ncclUniqueId id;
    if (addresses[0].size != sizeof id)
        return error_set(err, STATUS_FAILED, "rank 0's address is malformed");

    memcpy(&id, addresses[0].bytes, sizeof id);
    return explain(nccl, communicator_join(nccl->communicator, id, nccl->rank, nccl->world_size, err), err);
}

const struct device_backend nccl_backend = {
    .name = "nccl",
    .listen = nccl_listen,
    .connect = nccl_connect,
    .enqueue = nccl_enqueue,
    .await = nccl_await,
    .drain = nccl_drain,
    .is_running = nccl_is_running,
    .abort = nccl_abort,
    .retire = nccl_retire,
    .close = nccl_close,
};
