/* The interface to a device: memory, and the kernels that models and optimizers call.
 *
 * Work is queued in order and may finish later; only `download` waits. Device memory is never touched from
 * host code. Shapes are checked before they get here. Training thread only. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "worker/device/update.h"

#include <troupe/matrix.h>

#include <stdbool.h>
#include <stddef.h>

/* `stage` always accepts this many bytes. */
enum { DEVICE_CHUNK_BYTES = 1 << 20 };

enum { SQUARES_BLOCK = 1024, SQUARES_BINS = 32, SQUARES_BIN_SHIFT = 26 /* a float's bits to its bin */ };

struct device {
    const struct device_ops *ops;
    char name[104]; /* as "cpu" or "cuda:0" */
};

/* A framework's own pool of GPU memory, such as PyTorch's. */
struct device_allocator {
    void *context;
    void *(*allocate)(void *context, size_t bytes); /* NULL if there is not that much */
    void (*release)(void *context, void *memory);
    void (*trim)(void *context); /* gives what is unused back to the driver */
};

struct device_settings {
    int threads;      /* this worker's */
    int node_threads; /* the job's threads on this node, over all its workers */
    /* If this is a 16-bit type, the device may round the factors of every product to it. */
    uint32_t precision;
    int index; /* of a GPU, among those that the process sees */

    /* NULL, or the allocator of a framework that computes the model itself. It outlives the device, which
     * then starts on the default stream, and runs none of a model's kernels. */
    const struct device_allocator *allocator;
};

/* What a loss kernel adds to, in device memory. */
struct score {
    double loss;    /* summed over rows, which are samples or tokens */
    double correct; /* rows */
};

struct loss {
    troupe_matrix gradient, outputs, targets;
    float sample_weight; /* the gradient is that of each row's loss times this */
    struct score *score;
};

/* The arguments of the kernels of those names in <troupe/model.h>. In backward, `out` holds the output's
 * gradient. */
struct embedding {
    troupe_matrix out, tokens, table, positions; /* backward, the last two are gradients as well */
};

struct layer_norm {
    troupe_matrix out, x, gain, bias;
    troupe_matrix x_gradient, gain_gradient;
};

struct attention {
    troupe_matrix out, qkv, qkv_gradient;
    size_t heads, length; /* of a sample, in rows */
};

#define LAYER_NORM_EPSILON 1e-5F

/* GELU is x times the logistic function of a cubic in x, with these coefficients. */
#define GELU_LINEAR 1.5957691216F
#define GELU_CUBIC (GELU_LINEAR * 0.044715F)

/* The bytes in one element of a type such as TROUPE_FLOAT32. */
static inline size_t type_size(uint32_t type)
{
    return type == TROUPE_BFLOAT16 || type == TROUPE_FLOAT16 ? 2 : 4;
}

static inline troupe_matrix vector_of(const void *data, size_t count, uint32_t type)
{
    troupe_matrix vector = {(void *)data, 1, count, count, type, 0};
    return vector;
}

struct device_ops {
    bool is_host;                  /* its memory is host memory, and collectives may treat it so */
    const struct fused_ops *fused; /* NULL on the host, and in a build without cuDNN */

    enum status (*open)(const struct device_settings *settings, struct device **out, struct error *err);
    void (*close)(struct device *device);

    /* Zeroed. It lasts until it is released, which waits for queued work, or the device is closed. */
    enum status (*allocate)(struct device *device, size_t bytes, void **out, struct error *err);
    void (*release)(struct device *device, void *memory);
    size_t (*peak_memory)(struct device *device);

    /* These eight are NULL on the host. */

    void (*copy_bytes)(struct device *device, void *destination, const void *source, size_t bytes);

    /* Whether that much can be allocated, and still leave room for the buffers that NCCL takes on first use.
     */
    bool (*has_room)(struct device *device, size_t bytes);

    /* As `allocate`, but of host memory that the device can use as its own, though slowly. */
    enum status (*allocate_pinned)(struct device *device, size_t bytes, void **out, struct error *err);

    /* Moves an allocation into such memory, unless it is there, and updates the pointer. */
    enum status (*park)(struct device *device, void **memory, struct error *err);

    /* Gives back what kernels keep from step to step, and what the allocator has cached. */
    void (*trim)(struct device *device);

    /* With an allocator: later work goes on this cudaStream_t, and follows all earlier work. */
    void (*set_stream)(struct device *device, void *stream);

    /* The cudaStream_t on which work is queued. */
    void *(*stream)(struct device *device);

    /* STATUS_DEVICE_FAULT if the device has failed for good, even in work that others queued. It does not
     * wait. */
    enum status (*check)(struct device *device, struct error *err);

    /* Before the first `stage`: at least this much may be uploaded between two downloads without a wait. */
    enum status (*reserve)(struct device *device, size_t bytes, struct error *err);

    /* Fill the host memory that `stage` returns, then `upload` queues the copy. `bytes` is at most what was
     * reserved. */
    void *(*stage)(struct device *device, void *destination, size_t bytes);
    void (*upload)(struct device *device);

    /* Waits for all queued work, and reports its failure. With no bytes it does just that. */
    enum status (*download)(struct device *device, void *host, const void *source, size_t bytes,
                            struct error *err);

    void (*zero)(struct device *device, void *memory, size_t bytes);

    /* destination = source, or += with `accumulate`. */
    void (*copy)(struct device *device, float *destination, const float *source, size_t count,
                 bool accumulate);

    /* The same between matrices, of which one may be 16-bit. It rounds to the nearest, and adds only if
     * neither is. */
    void (*convert)(struct device *device, troupe_matrix to, troupe_matrix from);

    /* As torch.lerp, in place. `from` is a vector, which may be 16-bit. */
    void (*lerp)(struct device *device, float *to, troupe_matrix from, float weight);

    /* *total += the sum of squares. */
    void (*add_squares)(struct device *device, double *total, const float *values, size_t count);

    /* The same for whole blocks of SQUARES_BLOCK, with a total that no order of the blocks can change. Each
     * block's sum is rounded to a float, and added to the bin for its exponent, where a double holds the sum
     * of 2^21 such floats exactly. */
    void (*bin_squares)(struct device *device, double bins[SQUARES_BINS], const float *values, size_t count);

    /* Scales, clips and applies the gradient in one pass. */
    void (*update)(struct device *device, const struct update_rule *rule, const struct update_span *spans,
                   size_t count);

    /* As in <troupe/model.h>. An argument that can be a parameter may be 16-bit. */
    void (*matmul)(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b);
    void (*add_bias)(struct device *device, troupe_matrix x, troupe_matrix bias, bool relu);
    void (*relu_backward)(struct device *device, troupe_matrix gradient, troupe_matrix output);
    void (*sum_rows)(struct device *device, troupe_matrix sum, troupe_matrix x);
    void (*cross_entropy)(struct device *device, const struct loss *loss);
    void (*squared_error)(struct device *device, const struct loss *loss);
    void (*embed)(struct device *device, const struct embedding *embedding);
    void (*embed_backward)(struct device *device, const struct embedding *embedding);
    void (*layer_norm)(struct device *device, const struct layer_norm *norm);
    void (*layer_norm_backward)(struct device *device, const struct layer_norm *norm);
    void (*gelu)(struct device *device, troupe_matrix out, troupe_matrix x);
    void (*gelu_backward)(struct device *device, troupe_matrix gradient, troupe_matrix x);
    void (*attention)(struct device *device, const struct attention *attention);
    void (*attention_backward)(struct device *device, const struct attention *attention);
};

/* "auto" means the CPU here, since a job that has GPUs has been resolved to "cuda". An error says why the
 * device is not available, and which are. */
enum status device_find(const char *name, const struct device_ops **out, struct error *err);

/* Uploads any amount, in chunks. */
void device_upload(struct device *device, void *destination, const void *host, size_t bytes);

/* Device memory that is released all at once. Zeroed but for `device`, it is empty. */
struct device_arena {
    struct device *device;
    struct arena_block **blocks;
    size_t count;
};

/* `out` is the address of any kind of pointer. */
enum status device_arena_allocate(struct device_arena *arena, size_t bytes, void *out, struct error *err);
void device_arena_release(struct device_arena *arena);

/* Takes memory that the device has allocated in another way. */
void device_arena_adopt(struct device_arena *arena, void *memory);

/* Makes a block of `other` this arena's too, so it lasts until both have released it. False if it is not one
 * of its blocks, or has been parked. */
bool device_arena_share(struct device_arena *arena, const struct device_arena *other, const void *memory);

/* Parks the block that the pointer at `address` leads to, if it is the arena's alone, and updates that
 * pointer.
 */
enum status device_arena_park(struct device_arena *arena, void *address, struct error *err);

/* Releases one block, if it is the arena's. */
void device_arena_release_block(struct device_arena *arena, void *memory);
