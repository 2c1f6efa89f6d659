/* The CUDA device, as the rest of its module sees it. Training thread only.
 *
 * Kernels run on one stream, `compute`. Copies from the host and NCCL have streams of their own, tied to it
 * by events. A failure of queued work is recorded, and reported by the next download. */
#pragma once

#include "worker/device/cuda/kernels.h"
#include "worker/device/device.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

/* The stream and the staging memory for copies between host and device. Uploads take staging memory from the
 * front. All of it is free again once the host has waited for the device. */
struct copy_stream {
    cudaStream_t stream;
    cudaEvent_t copied;
    char *pinned, *staging; /* staging memory on the host, and as much on the device */
    size_t capacity, used;
    char *downloads; /* pinned, for downloads */

    /* What has been staged. */
    void *destination;
    size_t bytes;
};

/* What cuBLAS's manual asks for on Hopper. Given this, it allocates nothing in a step. */
enum { BLAS_WORKSPACE_BYTES = 32 << 20 };

/* Temporary matrices. Only the fused kernels use the last two. */
enum workspace { WORKSPACE_FIRST, WORKSPACE_SECOND, WORKSPACE_COPY, WORKSPACE_BIAS, WORKSPACE_COUNT };

struct cuda {
    struct device device;
    int index;
    const struct device_allocator *allocator; /* may be NULL */
    cudaStream_t compute;                     /* with an allocator, the framework's */
    cudaEvent_t switched;                     /* orders the next such stream after this one */
    cublasHandle_t blas;                      /* NULL with an allocator */
    void *blas_workspace;                     /* cuBLASLt shares it, on the same stream */
    struct fusion *fusion;                    /* NULL unless the fused kernels have been started */
    uint32_t precision;                       /* the type of the factors of products */
    struct launcher launcher;
    struct copy_stream copy_stream;

    struct cuda_block {
        void *memory;
        size_t bytes;
        bool is_pinned;
    } * blocks, workspaces[WORKSPACE_COUNT];
    size_t block_count, bytes_held, peak_bytes;

    enum status status;
    struct error failure;
};

extern const struct device_ops cuda_device;
extern const struct device_backend nccl_backend;
extern const struct fused_ops cuda_fused;

/* status.c */

struct cuda *cuda_of(struct device *device);

/* Each keeps the first failure, and returns whether there has been none. `reason` is a library's words. */
bool cuda_fail(struct cuda *cuda, const char *doing, const char *reason);
bool cuda_check(struct cuda *cuda, cudaError_t result, const char *doing);
bool cuda_check_blas(struct cuda *cuda, cublasStatus_t result, const char *doing);

enum status cuda_status(const struct cuda *cuda, struct error *err);
enum status cuda_check_device(struct device *device, struct error *err); /* implements `check` */

/* memory.c. All but the last implement the device_ops of the same names. */
enum status cuda_allocate(struct device *device, size_t bytes, void **out, struct error *err);
enum status cuda_allocate_pinned(struct device *device, size_t bytes, void **out, struct error *err);
enum status cuda_park(struct device *device, void **memory, struct error *err);
void cuda_release(struct device *device, void *memory);
void cuda_copy_bytes(struct device *device, void *destination, const void *source, size_t bytes);
bool cuda_has_room(struct device *device, size_t bytes);
void cuda_trim(struct device *device);
void cuda_zero(struct device *device, void *memory, size_t bytes);
size_t cuda_peak_memory(struct device *device);

/* A temporary matrix. Workspaces grow in a job's first step, which may fail: check the
 * status. */
troupe_matrix cuda_workspace(struct cuda *cuda, enum workspace index, size_t rows, size_t columns,
                             uint32_t type);

/* products.c */

cudaDataType cuda_type_of(troupe_matrix matrix);
cublasOperation_t cuda_operation_of(troupe_matrix matrix);

/* The matrix in the device's precision: itself, or a copy in that workspace. */
troupe_matrix cuda_rounded(struct cuda *cuda, enum workspace workspace, troupe_matrix matrix);

/* These implement the device_ops of the same names. A product may also be 16-bit. */
void cuda_matmul(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b);
void cuda_attention(struct device *device, const struct attention *attention);
void cuda_attention_backward(struct device *device, const struct attention *attention);

/* copy_stream.c. The last four implement the device_ops of the same names. */
void copy_stream_open(struct cuda *cuda);
void copy_stream_close(struct cuda *cuda);
enum status copy_stream_reserve(struct device *device, size_t bytes, struct error *err);
void *copy_stream_stage(struct device *device, void *destination, size_t bytes);
void copy_stream_upload(struct device *device);
enum status copy_stream_download(struct device *device, void *host, const void *source, size_t bytes,
                                 struct error *err);
