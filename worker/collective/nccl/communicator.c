#include "worker/collective/nccl/communicator.h"

#include "base/clock.h"
#include "base/memory.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

enum { POLL_MS = 50 };

struct communicator {
    int device_index;
    int64_t timeout_ms;
    pthread_t watcher;
    bool has_watcher;
    atomic_int owners; /* the watcher is one, since it may outlive the group */
    sem_t alarm;       /* wakes it */
    atomic_bool has_failed;

    /* Over the rest. NCCL allows an abort only while no other call uses the handle, so this is held around
     * every other. */
    pthread_mutex_t lock;
    ncclComm_t handle;    /* NULL before it is joined, and once the watcher has taken it */
    ncclResult_t result;  /* NCCL's first error, if there was one, */
    struct error failure; /* in words */
};

static void release(struct communicator *communicator)
{
    if (--communicator->owners > 0)
        return;
    pthread_mutex_destroy(&communicator->lock);
    sem_destroy(&communicator->alarm);
    free(communicator);
}

static struct timespec time_after(int64_t milliseconds)
{
    int64_t microseconds = clock_unix_microseconds() + milliseconds * 1000;
    return (struct timespec){microseconds / 1000000, microseconds % 1000000 * 1000};
}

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

static void *watch(void *context)
{
    struct communicator *communicator = context;
    cudaSetDevice(communicator->device_index); /* or the abort would open GPU 0 for this thread */
    while (!communicator->has_failed) {
        struct timespec until = time_after(POLL_MS);
        poll_state(communicator);
        sem_timedwait(&communicator->alarm, &until);
    }

    pthread_mutex_lock(&communicator->lock);
    ncclComm_t handle = communicator->handle;
    communicator->handle = NULL;
    pthread_mutex_unlock(&communicator->lock);
    if (handle)
        ncclCommAbort(handle);
    release(communicator);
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
    struct timespec until = time_after(communicator->timeout_ms);
    if (communicator->has_watcher && pthread_timedjoin_np(communicator->watcher, NULL, &until) != 0)
        pthread_detach(communicator->watcher);
    communicator->has_watcher = false;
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
    communicator->owners++;
    errno = pthread_create(&communicator->watcher, NULL, watch, communicator);
    communicator->has_watcher = errno == 0;
    if (!communicator->has_watcher) {
        communicator->owners--;
        return error_set_errno(err, STATUS_FAILED, "start a thread to watch NCCL");
    }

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

struct communicator *communicator_create(int device_index, int64_t timeout_ms)
{
    struct communicator *communicator = memory_new(1, sizeof *communicator);
    *communicator =
        (struct communicator){device_index, timeout_ms, .owners = 1, .failure = {"the group was aborted"}};
    sem_init(&communicator->alarm, 0, 0);
    pthread_mutex_init(&communicator->lock, NULL);
    return communicator;
}

/* It aborts even after success: all work has been waited for, and ncclCommDestroy can wait for ever. */
void communicator_destroy(struct communicator *communicator)
{
    communicator_abort(communicator);
    release(communicator);
}
