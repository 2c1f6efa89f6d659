/* A non-blocking NCCL communicator, and the thread that watches it.
 *
 * An operation with a lost peer runs until ncclCommAbort, and meanwhile the training thread may block in any
 * CUDA call, its own or PyTorch's. So the watcher makes that call. NCCL allows it only while no other thread
 * is inside NCCL, so a lock is held around every call, and never around one of CUDA's. */
#pragma once

#include "base/error.h"

#include <nccl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>

struct communicator {
    int device_index;
    pthread_t watcher;
    bool has_watcher;
    sem_t alarm;            /* wakes the watcher */
    atomic_bool has_failed; /* set before the abort, so work that ends while it is clear was not cut short */

    pthread_mutex_t lock; /* over the rest */
    ncclComm_t handle;    /* NULL before it is joined, and once it is aborted */
    ncclResult_t result;  /* NCCL's first error, if there was one, */
    struct error failure; /* in words */
};

void communicator_open(struct communicator *communicator, int device_index);
void communicator_close(struct communicator *communicator);

/* Rank 0's, for all to join with. */
enum status communicator_make_id(struct communicator *communicator, ncclUniqueId *out, struct error *err);
enum status communicator_join(struct communicator *communicator, ncclUniqueId id, int rank, int world_size,
                              struct error *err);

/* Makes NCCL's calls as one group, and returns once they are on their stream. */
typedef ncclResult_t nccl_calls(ncclComm_t handle, const void *context);
enum status communicator_launch(struct communicator *communicator, nccl_calls *calls, const void *context,
                                struct error *err);

enum status communicator_status(struct communicator *communicator, struct error *err);

/* From any thread. It does not wait. */
void communicator_request_abort(struct communicator *communicator);

/* Returns once NCCL has aborted. */
void communicator_abort(struct communicator *communicator);
