/* One optimizer step, as data that any device's kernel can follow. The arithmetic is torch.optim's:
 *
 *     g = clamp(gradient * scale, -clamp, clamp) + l2 * p;   p *= shrink
 *     SGD:    m = momentum * m + g;   p -= rate * (nesterov ? g + momentum * m : m)
 *     Adam:   m += (1 - beta1) (g - m);   v = beta2 * v + (1 - beta2) g g
 *             p -= rate * m / (sqrt(v) * correction + eps)
 *
 * Kernels add 0 to the gradient, which turns -0 into 0: an idle worker's zeros would do so too, and exact
 * mode must not tell the difference. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum update_kind { UPDATE_SGD, UPDATE_MOMENTUM, UPDATE_NESTEROV, UPDATE_ADAM };

struct update_rule {
    enum update_kind kind;
    float scale, clamp;
    float momentum;
    float one_minus_beta1, beta2, one_minus_beta2, eps;

    /* These two are this wide so that a kernel's argument has no padding. */
    uint32_t rounded_type; /* 16-bit, of any span's `rounded` */
    uint32_t others_read;  /* the CPU's other cores will read the parameters next */
};

/* Part of one tensor. Tensors differ in their decay, and in how many steps they have taken. */
struct update_span {
    float *parameters;
    const float *gradient;
    float *first_moment, *second_moment; /* NULL where the rule has none */
    size_t count;
    float rate, correction, l2, shrink;
    void *rounded; /* NULL, or where a GPU also stores the new parameters, in 16 bits */
};
