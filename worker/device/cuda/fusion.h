/* The CUDA device's side of worker/device/fused.h, as its own files see it. Training thread only. */
#pragma once

#include "worker/device/cuda/cuda.h"
#include "worker/device/cuda/fused_kernels.h"
#include "worker/device/cuda/sdpa.h"

#include <cublasLt.h>
#include <stdio.h>

/* The libraries' plans are made when a shape is first seen, and kept until the device closes. */
struct fusion {
    cublasLtHandle_t blas;
    struct product_plan *product_plans;
    size_t product_plan_count;

    struct sdpa *sdpa;
    struct attention_plan *attention_plans;
    size_t attention_plan_count;

    struct tile_sums *tiles;
    size_t fallbacks;
    bool is_exact;
};

/* Counts a shape that a library has no kernel for, and says so in the worker's log. */
static inline void fusion_note_fallback(struct fusion *fusion, const char *shape, const char *why)
{
    fusion->fallbacks++;
    fprintf(stderr, "warning: trainer.fused_kernels: %s takes a slower path: %s\n", shape, why);
}

/* fused_products.c. The first implements `multiply`. */
void fused_multiply(struct device *device, const struct product *product);
void product_plans_free(struct fusion *fusion);

/* fused_attention.c. The first two implement `attention` and its backward pass. */
void fused_attend(struct device *device, const struct fused_attention *attention);
void fused_attend_backward(struct device *device, const struct fused_attention *attention);
void attention_plans_free(struct fusion *fusion);
