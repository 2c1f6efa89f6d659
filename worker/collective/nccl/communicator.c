#include "worker/collective/nccl/communicator.h"

#include <errno.h>
#include <sched.h>
#include <time.h>

enum { POLL_NANOSECONDS = 50000000, SECOND = 1000000000 };

/* With the lock held. Returns its argument. */
static ncclResult_t note(struct communicator *communicator, ncclResult_t result)
{
    if (result != ncclSuccess && result != ncclInProgress && !communicator->has_failed) {
        communicator->result = result;
        error_format(&communicator->failure, "NCCL: %s: %s", ncclGetErrorString(result),
                     ncclGetLastError(NULL));
        communicator_request_abort(communicator);
    }
    return result;
}

static ncclResult_t poll_state(struct communicator *communicator)
{
    ncclResult_t state = ncclSuccess;
    pthread_mutex_lock(&communicator->lock);
    if (communicator->handle)
        note(communicator, ncclCommGetAsyncError(communicator->handle, &state));
    note(communicator, state);
    pthread_mutex_unlock(&communicator->lock);
    return state;
}

/* The watcher */

static void abort_handle(struct communicator *communicator)
{
    pthread_mutex_lock(&communicator->lock);
    if (communicator->handle)
        ncclCommAbort(communicator->handle);
    communicator->handle = NULL;
    pthread_mutex_unlock(&communicator->lock);
}

static void sleep_until_alarm(struct communicator *communicator)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + POLL_NANOSECONDS) / SECOND;
    until.tv_nsec = (until.tv_nsec + POLL_NANOSECONDS) % SECOND;
    sem_timedwait(&communicator->alarm, &until);
}

static void *watch(void *context)
{
    struct communicator *communicator = context;
    cudaSetDevice(communicator->device_index); /* or the abort would open GPU 0 for this thread */
    while (!communicator->has_failed) {
        poll_state(communicator);
        sleep_until_alarm(communicator);
    }
    abort_handle(communicator);
    return NULL;
}

void communicator_request_abort(struct communicator *communicator)
{
    communicator->has_failed = true;
    sem_post(&communicator->alarm);
}

void communicator_abort(struct communicator *communicator)
{
    communicator_request_abort(communicator);
    if (communicator->has_watcher)
        pthread_join(communicator->watcher, NULL);
    communicator->has_watcher = false;
    abort_handle(communicator);
}

/* The training thread */

/* A peer's death shows as a remote or system error, but also as an internal or a CUDA one, as when its memory
 * can no longer be mapped. The error of a broken group is reported only if no other cause turns up. */
enum status communicator_status(struct communicator *communicator, struct error *err)
{
    if (!communicator->has_failed)
        return STATUS_OK;

    pthread_mutex_lock(&communicator->lock);
    bool is_misuse = communicator->result == ncclInvalidArgument || communicator->result == ncclInvalidUsage;
    *err = communicator->failure;
    pthread_mutex_unlock(&communicator->lock);
    return is_misuse ? STATUS_FAILED : STATUS_BROKEN;
}

/* Any call may only be under way when it returns. */
static enum status finish(struct communicator *communicator, struct error *err)
{
    while (!communicator->has_failed && poll_state(communicator) == ncclInProgress)
        sched_yield();
    return communicator_status(communicator, err);
}

enum status communicator_make_id(struct communicator *communicator, ncclUniqueId *out, struct error *err)
{
    pthread_mutex_lock(&communicator->lock);
    note(communicator, ncclGetUniqueId(out));
    pthread_mutex_unlock(&communicator->lock);
    return communicator_status(communicator, err);
}

enum status communicator_join(struct communicator *communicator, ncclUniqueId id, int rank, int world_size,
                              struct error *err)
{
    errno = pthread_create(&communicator->watcher, NULL, watch, communicator);
    if (errno != 0)
        return error_set_errno(err, STATUS_FAILED, "start a thread to watch NCCL");
    communicator->has_watcher = true;

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    pthread_mutex_lock(&communicator->lock);
    if (!communicator->has_failed)
        note(communicator, ncclCommInitRankConfig(&communicator->handle, world_size, id, rank, &config));
    pthread_mutex_unlock(&communicator->lock);
    return finish(communicator, err);
}

enum status communicator_launch(struct communicator *communicator, nccl_calls *calls, const void *context,
                                struct error *err)
{
    pthread_mutex_lock(&communicator->lock);
    if (!communicator->has_failed && note(communicator, ncclGroupStart()) == ncclSuccess) {
        note(communicator, calls(communicator->handle, context));
        note(communicator, ncclGroupEnd());
    }
    pthread_mutex_unlock(&communicator->lock);
    return finish(communicator, err);
}

void communicator_open(struct communicator *communicator, int device_index)
{
    *communicator = (struct communicator){device_index, .failure = {"the group was aborted"}};
    sem_init(&communicator->alarm, 0, 0);
    pthread_mutex_init(&communicator->lock, NULL);
}

/* It aborts even after success: all work has been waited for, and ncclCommDestroy can wait on peers. */
void communicator_close(struct communicator *communicator)
{
    communicator_abort(communicator);
    pthread_mutex_destroy(&communicator->lock);
    sem_destroy(&communicator->alarm);
}
