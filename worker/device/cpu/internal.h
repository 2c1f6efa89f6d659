/* What the CPU device's files share. They split each kernel's work among the worker's threads. The split
 * depends only on shapes and the thread count, so a job gives the same bits every time. */
#pragma once

#include "base/memory.h"
#include "worker/device/cpu/kernels.h"
#include "worker/device/cpu/thread_pool.h"
#include "worker/device/device.h"

/* The least work that is worth a thread: in elements, and in multiply-adds. */
enum { ELEMENT_GRAIN = 1 << 15, PRODUCT_GRAIN = 1 << 18 };
/* What a kernel may be using at once: its own floats, and two 16-bit arguments as floats. */
enum workspace_use { WORKSPACE_KERNEL, WORKSPACE_FIRST, WORKSPACE_SECOND, WORKSPACE_COUNT };

struct block {
    void *pages;
    size_t bytes;
};

struct cpu {
    struct device device;
    const struct kernel_set *kernels;
    struct thread_pool *thread_pool;
    size_t threads;
    double *partial_sums; /* one for each thread */
    float *scratch;       /* THIN_SCRATCH_FLOATS for each thread */
    struct block *blocks;
    size_t block_count;

    struct workspace {
        float *floats;
        size_t count;
    } workspaces[WORKSPACE_COUNT];
};

static inline struct cpu *cpu_of(struct device *device)
{
    return CONTAINER_OF(device, struct cpu, device);
}

/* One thread's part of `count` floats, in whole cache lines. */
static inline struct range split_cache_lines(size_t count, size_t thread, size_t threads)
{
    struct range lines = range_split(divide_up(count, CACHE_LINE), thread, threads);
    size_t first = size_min(lines.first * CACHE_LINE, count);
    return (struct range){first, size_min(lines.count * CACHE_LINE, count - first)};
}

/* workspace.c. The floats are valid until the next call for the same use. */
float *cpu_workspace(struct cpu *cpu, enum workspace_use use, size_t count);

/* layers.c */

/* Multiplies float32 matrices on the calling thread, which is number `thread` of the pool. */
void cpu_multiply(const struct cpu *cpu, size_t thread, troupe_matrix c, troupe_matrix a, troupe_matrix b);

/* The matrix itself, or if it is 16-bit a copy in that workspace. */
troupe_matrix cpu_as_floats(struct cpu *cpu, enum workspace_use use, troupe_matrix matrix);

/* The rest implement device_ops, in layers.c, loss.c, sequence.c and attention.c. */
void cpu_convert(struct device *device, troupe_matrix to, troupe_matrix from);
void cpu_matmul(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b);
void cpu_add_bias(struct device *device, troupe_matrix x, troupe_matrix bias, bool relu);
void cpu_relu_backward(struct device *device, troupe_matrix gradient, troupe_matrix output);
void cpu_sum_rows(struct device *device, troupe_matrix sum, troupe_matrix x);
void cpu_gelu(struct device *device, troupe_matrix out, troupe_matrix x);
void cpu_gelu_backward(struct device *device, troupe_matrix gradient, troupe_matrix x);
void cpu_cross_entropy(struct device *device, const struct loss *loss);
void cpu_squared_error(struct device *device, const struct loss *loss);
void cpu_embed(struct device *device, const struct embedding *embedding);
void cpu_embed_backward(struct device *device, const struct embedding *embedding);
void cpu_layer_norm(struct device *device, const struct layer_norm *norm);
void cpu_layer_norm_backward(struct device *device, const struct layer_norm *norm);
void cpu_attention(struct device *device, const struct attention *attention);
