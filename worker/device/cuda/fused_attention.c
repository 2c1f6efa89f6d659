/* Attention from cuDNN. Where it has no engine, the plain attention runs on fp32 copies, a sample at a time.
 */
#include "worker/device/cuda/fusion.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 16 }; /* of every pointer that cuDNN is given, in bytes */

/* It has no padding, so it can be compared as bytes. The gradients' strides are 0 in a forward pass. */
struct attention_key {
    size_t rows, width, heads, length;
    size_t out_stride, qkv_stride, out_gradient_stride, qkv_gradient_stride;
};

struct attention_plan {
    struct attention_key key;
    struct sdpa_plan *kernels; /* NULL if cuDNN has none */
};

/* In exact mode, only the shape may choose the path. An engine that is missing here, as when NVRTC is, may be
 * found on another node, which would then get other bits. */
static struct sdpa_plan *create_kernels(struct cuda *cuda, const struct fused_attention *of, bool is_backward)
{
    struct error why;
    struct sdpa_plan *kernels = NULL;
    enum status status = sdpa_plan_create(cuda->fusion->sdpa, of, is_backward, &kernels, &why);
    if (status == STATUS_OK)
        return kernels;

    char shape[128];
    snprintf(shape, sizeof shape, "attention%s over %zu tokens with heads of %zu",
             is_backward ? "'s backward pass" : "", of->length, of->out.columns / of->heads);
    error_prefix(&why, "cuDNN has no engine for it");
    if (status == STATUS_INVALID || !cuda->fusion->is_exact) {
        fusion_note_fallback(cuda->fusion, shape, why.message);
    } else {
        error_advise(&why, "set trainer.fused_kernels to false to train in exact mode without it");
        cuda_fail(cuda, shape, why.message);
    }
    return NULL;
}

static struct sdpa_plan *plan_for(struct cuda *cuda, const struct fused_attention *of, bool is_backward)
{
    struct fusion *fusion = cuda->fusion;
    struct attention_key key = {of->out.rows,
                                of->out.columns,
                                of->heads,
                                of->length,
                                of->out.stride,
                                of->qkv.stride,
                                is_backward ? of->out_gradient.stride : 0,
                                is_backward ? of->qkv_gradient.stride : 0};
    for (size_t i = 0; i < fusion->attention_plan_count; i++)
        if (memcmp(&fusion->attention_plans[i].key, &key, sizeof key) == 0)
            return fusion->attention_plans[i].kernels;

    struct sdpa_plan *kernels = create_kernels(cuda, of, is_backward);
    *APPEND(fusion->attention_plans, fusion->attention_plan_count) = (struct attention_plan){key, kernels};
    return kernels;
}

void attention_plans_free(struct fusion *fusion)
{
    for (size_t i = 0; i < fusion->attention_plan_count; i++)
        sdpa_plan_destroy(fusion->attention_plans[i].kernels);
    free(fusion->attention_plans);
}

static bool are_aligned(const void *first, const void *second)
{
    return ((uintptr_t)first | (uintptr_t)second) % ALIGNMENT == 0;
}

/* A backward pass needs the statistics that only cuDNN's forward pass leaves. */
static struct sdpa_plan *find_kernels(struct cuda *cuda, const struct fused_attention *of, bool is_backward)
{
    if (!are_aligned(of->out.data, of->qkv.data) || !are_aligned(of->statistics, NULL))
        return NULL;
    struct sdpa_plan *forward = plan_for(cuda, of, false);
    if (!forward || !is_backward)
        return forward;
    return are_aligned(of->out_gradient.data, of->qkv_gradient.data) ? plan_for(cuda, of, true) : NULL;
}

static void run_kernels(struct cuda *cuda, struct sdpa_plan *kernels, const struct fused_attention *of)
{
    size_t floats = divide_up(sdpa_plan_workspace_bytes(kernels), sizeof(float));
    void *workspace = cuda_workspace(cuda, WORKSPACE_FIRST, 1, floats, TROUPE_FLOAT32).data;

    struct error err;
    if (cuda->status == STATUS_OK && sdpa_plan_run(kernels, of, workspace, &err) != STATUS_OK)
        cuda_fail(cuda, "attention", err.message);
}

static troupe_matrix sample_of(troupe_matrix narrow, size_t first_row, size_t length)
{
    narrow.data = (uint16_t *)narrow.data + first_row * narrow.stride;
    narrow.rows = length;
    return narrow;
}

static void copy(struct cuda *cuda, troupe_matrix to, troupe_matrix from)
{
    if (cuda->status == STATUS_OK)
        cuda_check(cuda, launch_convert(cuda->launcher, to, from), "attention");
}

static void run_plain(struct cuda *cuda, const struct fused_attention *of, bool is_backward)
{
    size_t width = of->out.columns, length = of->length;
    troupe_matrix all = cuda_workspace(cuda, WORKSPACE_COPY, length, 7 * width, TROUPE_FLOAT32);
    if (cuda->status != STATUS_OK)
        return;

    float *start = all.data;
    struct attention wide = {{start, length, width, all.stride, .type = all.type},
                             {start + width, length, 3 * width, all.stride, .type = all.type},
                             {start + 4 * width, length, 3 * width, all.stride, .type = all.type},
                             of->heads,
                             length};
    for (size_t row = 0; row < of->out.rows; row += length) {
        copy(cuda, wide.qkv, sample_of(of->qkv, row, length));
        if (is_backward) {
            copy(cuda, wide.out, sample_of(of->out_gradient, row, length));
            cuda_attention_backward(&cuda->device, &wide);
            copy(cuda, sample_of(of->qkv_gradient, row, length), wide.qkv_gradient);
        } else {
            cuda_attention(&cuda->device, &wide);
            copy(cuda, sample_of(of->out, row, length), wide.out);
        }
    }
}

static void attend(struct cuda *cuda, const struct fused_attention *of, bool is_backward)
{
    if (cuda->status != STATUS_OK)
        return;
    struct sdpa_plan *kernels = find_kernels(cuda, of, is_backward);
    if (kernels)
        run_kernels(cuda, kernels, of);
    else
        run_plain(cuda, of, is_backward);
}

void fused_attend(struct device *device, const struct fused_attention *attention)
{
    attend(cuda_of(device), attention, false);
}

void fused_attend_backward(struct device *device, const struct fused_attention *attention)
{
    attend(cuda_of(device), attention, true);
}
