/* A non-blocking NCCL communicator, and the thread that watches it.
 *
 * An operation with a lost peer runs until ncclCommAbort, and meanwhile the training thread may block in any
 * CUDA call, its own or PyTorch's. So the watcher makes that call. Training thread only, except where a
 * function says otherwise. */
#pragma once

#include "base/error.h"

#include <nccl.h>
#include <stdint.h>

struct communicator;

/* The caller owns the result. `timeout_ms` limits the wait for an abort. */
struct communicator *communicator_create(int device_index, int64_t timeout_ms);
void communicator_destroy(struct communicator *communicator);

/* Rank 0's, for all to join with. */
enum status communicator_make_id(struct communicator *communicator, ncclUniqueId *out, struct error *err);
enum status communicator_join(struct communicator *communicator, ncclUniqueId id, int rank, int world_size,
                              struct error *err);

/* Makes NCCL's calls as one group, and returns once they are on their stream. */
typedef ncclResult_t nccl_calls(ncclComm_t handle, const void *context);
enum status communicator_launch(struct communicator *communicator, nccl_calls *calls, const void *context,
                                struct error *err);

/* Fails from before an abort begins, so work that has ended while it succeeds was not cut short. */
enum status communicator_status(struct communicator *communicator, struct error *err);

/* From any thread. It does not wait. */
void communicator_request_abort(struct communicator *communicator);

/* Returns once NCCL has aborted, or the time is up. NCCL ends its kernels at once, but may then wait for a
 * peer that is frozen, since peers on one machine share its proxy threads. */
void communicator_abort(struct communicator *communicator);
