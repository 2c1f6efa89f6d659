/* Causal scaled dot-product attention from cuDNN. This is all that C sees of NVIDIA's cudnn-frontend.
 * Training thread only. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "worker/device/fused.h"

struct sdpa;      /* a cuDNN handle */
struct sdpa_plan; /* kernels for one shape and direction */

/* Loads cuDNN, for the rest of the process. */
enum status sdpa_load(const char *library, struct error *err);

/* `architecture` is as 90. On success the caller owns *out. */
enum status sdpa_open(cudaStream_t stream, int architecture, bool is_deterministic, struct sdpa **out,
                      struct error *err);
void sdpa_close(struct sdpa *cudnn); /* accepts NULL */

/* Looks only at types, shapes and strides. It compiles kernels, which takes seconds. On success the caller
 * owns *out. STATUS_INVALID if cuDNN does not take such a shape, and STATUS_FAILED if it has no engine here.
 */
enum status sdpa_plan_create(struct sdpa *cudnn, const struct fused_attention *attention, bool is_backward,
                             struct sdpa_plan **out, struct error *err);
void sdpa_plan_destroy(struct sdpa_plan *plan); /* accepts NULL */

size_t sdpa_plan_workspace_bytes(const struct sdpa_plan *plan);

/* Queues it. Every matrix starts on a multiple of 16 bytes. */
enum status sdpa_plan_run(struct sdpa_plan *plan, const struct fused_attention *attention, void *workspace,
                          struct error *err);

#ifdef __cplusplus
}
#endif
