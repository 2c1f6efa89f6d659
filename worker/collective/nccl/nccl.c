/* The NCCL back end, part of the CUDA module. Operations run on a stream of their own: each waits, through
 * an event, for the kernels queued before it, and later kernels wait for it only when told to.
 *
 * The communicator is non-blocking, so every call may only be under way when it returns, and is polled
 * to its end. An abort from another thread just raises a flag: NCCL allows ncclCommAbort only while no
 * other thread is inside it, so the training thread calls it, from whichever poll it is in. */
#include "base/memory.h"
#include "worker/collective/backend.h"
#include "worker/device/cuda/cuda.h"

#include <nccl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The events are a ring. Waiting for one that has been reused waits for a later operation, which is safe. */
enum { DONE_EVENTS = 64 };

struct nccl {
    struct cuda *cuda;
    int rank, world_size;
    ncclComm_t communicator; /* NULL before connecting, and once aborted */
    cudaStream_t stream;
    cudaEvent_t ready, done[DONE_EVENTS];
    uint64_t queued;
    atomic_bool is_aborted;
};

static void abort_communicator(struct nccl *nccl)
{
    if (nccl->communicator)
        ncclCommAbort(nccl->communicator); /* which also ends its kernels */
    nccl->communicator = NULL;
    atomic_store(&nccl->is_aborted, true);
}

static enum status check_result(struct nccl *nccl, ncclResult_t result, struct error *err)
{
    enum status status = STATUS_OK;
    if (atomic_load(&nccl->is_aborted)) {
        status = error_set(err, STATUS_BROKEN, "the job was stopped");
    } else if (result != ncclSuccess && result != ncclInProgress) {
        /* A lost peer shows as either of these. This error is reported only if no other cause turns up. */
        bool may_be_a_peer = result == ncclRemoteError || result == ncclSystemError;
        status = error_set(err, may_be_a_peer ? STATUS_BROKEN : STATUS_FAILED, "NCCL: %s: %s",
                           ncclGetErrorString(result), ncclGetLastError(NULL));
    }

    if (status != STATUS_OK)
        abort_communicator(nccl);
    return status;
}

static ncclResult_t state_of(const struct nccl *nccl)
{
    ncclResult_t state = ncclSuccess;
    ncclResult_t result =
        nccl->communicator ? ncclCommGetAsyncError(nccl->communicator, &state) : ncclSuccess;
    return result == ncclSuccess ? state : result;
}

static enum status check_async_error(void *context, struct error *err)
{
    return check_result(context, state_of(context), err);
}

/* Polls a non-blocking call to its end. An operation is on the stream only then. */
static enum status finish(struct nccl *nccl, ncclResult_t result, struct error *err)
{
    while (result == ncclInProgress && !atomic_load(&nccl->is_aborted)) {
        sched_yield();
        result = state_of(nccl);
    }
    return check_result(nccl, result, err);
}

static ncclResult_t exchange(struct nccl *nccl, const struct p2p_op *send, const struct p2p_op *receive)
{
    ncclResult_t results[4] = {ncclGroupStart()};
    if (send->peer != NOBODY)
        results[1] =
            ncclSend(send->buffer, send->bytes, ncclUint8, send->peer, nccl->communicator, nccl->stream);
    if (receive->peer != NOBODY)
        results[2] = ncclRecv(receive->buffer, receive->bytes, ncclUint8, receive->peer, nccl->communicator,
                              nccl->stream);
    results[3] = ncclGroupEnd();

    for (size_t i = 0; i < 3; i++)
        if (results[i] != ncclSuccess && results[i] != ncclInProgress)
            return results[i];
    return results[3];
}

static ncclResult_t issue(struct nccl *nccl, const struct operation *operation)
{
    if (operation->kind == OPERATION_EXCHANGE)
        return exchange(nccl, &operation->send, &operation->receive);

    ncclDataType_t type = operation->type == ITEM_FLOAT             ? ncclFloat32
                          : operation->type == ITEM_DOUBLE          ? ncclFloat64
                          : operation->type == ITEM_BYTE            ? ncclUint8
                          : operation->half_type == TROUPE_BFLOAT16 ? ncclBfloat16
                                                                    : ncclFloat16;
    size_t count = operation->count;
    char *whole = operation->buffer,
         *ours = whole + (size_t)nccl->rank * count * operation->type; /* NCCL's "in place" */
    if (operation->kind == OPERATION_REDUCE_SCATTER)
        return ncclReduceScatter(whole, ours, count, type, ncclSum, nccl->communicator, nccl->stream);
    if (operation->kind == OPERATION_ALL_GATHER)
        return ncclAllGather(ours, whole, count, type, nccl->communicator, nccl->stream);
    if (operation->kind == OPERATION_ALL_REDUCE)
        return ncclAllReduce(whole, whole, count, type, ncclSum, nccl->communicator, nccl->stream);
    return ncclBroadcast(whole, whole, count, type, operation->root, nccl->communicator, nccl->stream);
}

static enum status nccl_run(void *state, const struct operation *operation, struct error *err)
{
    struct nccl *nccl = state;
    struct cuda *cuda = nccl->cuda;
    cuda_check(cuda, cudaEventRecord(nccl->ready, cuda->compute), "start a collective");
    cuda_check(cuda, cudaStreamWaitEvent(nccl->stream, nccl->ready, 0), "start a collective");

    enum status status = cuda_status(cuda, err);
    if (status == STATUS_OK)
        status = finish(nccl, nccl->communicator ? issue(nccl, operation) : ncclSuccess, err);
    if (status != STATUS_OK)
        return status;

    cuda_check(cuda, cudaEventRecord(nccl->done[++nccl->queued % DONE_EVENTS], nccl->stream),
               "start a collective");
    return cuda_status(cuda, err);
}

static void nccl_await(void *state, uint64_t ticket)
{
    struct nccl *nccl = state;
    cuda_check(nccl->cuda, cudaStreamWaitEvent(nccl->cuda->compute, nccl->done[ticket % DONE_EVENTS], 0),
               "wait for a collective");
}

static void nccl_abort(void *state)
{
    atomic_store(&((struct nccl *)state)->is_aborted, true);
}

/* Clears the device's error if a lost peer caused it, since the device itself is fine. */
static void nccl_retire(void *state)
{
    struct nccl *nccl = state;
    abort_communicator(nccl);
    if (nccl->cuda->watch_context != nccl)
        return;

    nccl->cuda->watch = NULL;
    nccl->cuda->watch_context = NULL;
    if (nccl->cuda->status == STATUS_BROKEN)
        nccl->cuda->status = STATUS_OK;
    if (nccl->queued > 0) /* what was cut short still has to drain */
        nccl_await(nccl, nccl->queued);
}

/* Aborts even after success: all our work has been waited for, and ncclCommDestroy can wait on peers. */
static void nccl_close(void *state)
{
    struct nccl *nccl = state;
    nccl_retire(nccl);
    for (size_t i = 0; i < DONE_EVENTS && nccl->done[i]; i++)
        cudaEventDestroy(nccl->done[i]);
    if (nccl->ready)
        cudaEventDestroy(nccl->ready);
    if (nccl->stream)
        cudaStreamDestroy(nccl->stream);
    free(nccl);
}

static enum status create_stream(struct nccl *nccl, struct error *err)
{
    struct cuda *cuda = nccl->cuda;
    int least = 0,
        greatest = 0; /* so that a collective, on which peers wait, is not queued behind backward */
    cuda_check(cuda, cudaDeviceGetStreamPriorityRange(&least, &greatest), "create a stream");
    cuda_check(cuda, cudaStreamCreateWithPriority(&nccl->stream, cudaStreamNonBlocking, greatest),
               "create a stream");
    cuda_check(cuda, cudaEventCreateWithFlags(&nccl->ready, cudaEventDisableTiming), "create an event");
    for (size_t i = 0; i < DONE_EVENTS; i++)
        cuda_check(cuda, cudaEventCreateWithFlags(&nccl->done[i], cudaEventDisableTiming), "create an event");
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

    enum status status = create_stream(nccl, err);
    if (status == STATUS_OK && nccl->rank == 0 && nccl->world_size > 1)
        status = check_result(nccl, ncclGetUniqueId(text_extend(address, sizeof(ncclUniqueId))), err);
    if (status != STATUS_OK) {
        nccl_close(nccl);
        return status;
    }

    *state = nccl;
    return STATUS_OK;
}

static enum status nccl_connect(void *state, struct address *addresses, struct error *err)
{
    struct nccl *nccl = state;
    ncclUniqueId id;
    nccl->cuda->watch = check_async_error;
    nccl->cuda->watch_context = nccl;
    if (nccl->world_size == 1)
        return STATUS_OK;
    if (addresses[0].size != sizeof id)
        return error_set(err, STATUS_FAILED, "rank 0's address is malformed");
    memcpy(&id, addresses[0].bytes, sizeof id);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result =
        ncclCommInitRankConfig(&nccl->communicator, nccl->world_size, id, nccl->rank, &config);
    return finish(nccl, result == ncclSuccess ? ncclInProgress : result,
                  err); /* success may only mean "begun" */
}

const struct backend nccl_backend = {
    .name = "nccl",
    .listen = nccl_listen,
    .connect = nccl_connect,
    .run = nccl_run,
    .await = nccl_await,
    .abort = nccl_abort,
    .retire = nccl_retire,
    .close = nccl_close,
};
