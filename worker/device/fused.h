/* The kernels of trainer.fused_kernels, which a device may have beside its plain ones. They keep activations
 * in the job's 16-bit type ("narrow"), and compute in fp32. Parameters are narrow, and their gradients are
 * fp32. The rules of device.h hold. */
#pragma once

#include "worker/device/device.h"

/* What is done to a product before it is stored. */
enum epilogue {
    EPILOGUE_NONE,
    EPILOGUE_BIAS,          /* c = a b + bias */
    EPILOGUE_BIAS_RESIDUAL, /* c = a b + bias + extra, where c and extra are fp32 */
    EPILOGUE_BIAS_GELU,     /* extra = a b + bias, and c = gelu(extra) */
    EPILOGUE_GELU_BACKWARD, /* c = a b, times GELU's slope at extra */
};

/* With no epilogue, c may be fp32 and may have TROUPE_ACCUMULATE. A factor that is fp32 is rounded first. */
struct product {
    troupe_matrix c, a, b;
    size_t epilogue; /* of that enum, and this wide so that a kernel's argument has no padding */
    troupe_matrix bias, extra;
};

/* `statistics` has room for a float for each row and head, in a form that only the device knows. */
struct fused_attention {
    troupe_matrix out, qkv, out_gradient, qkv_gradient; /* all narrow */
    float *statistics;
    size_t heads, length;
};

struct fused_ops {
    /* Finds the libraries, or says why it cannot. It needs no device. */
    enum status (*load)(struct error *err);

    /* Before any of the rest. With `is_exact` they give the same bits every time. Closing the device stops
     * them. */
    enum status (*start)(struct device *device, bool is_exact, struct error *err);
    void (*stop)(struct device *device);

    /* How many shapes a library has had no kernel for, so that slower ones were used. */
    size_t (*fallbacks)(struct device *device);

    /* As the device's own, with the same bits. Once these have started, that one calls this. */
    void (*convert)(struct device *device, troupe_matrix to, troupe_matrix from);

    void (*multiply)(struct device *device, const struct product *product);

    /* Returns x as a narrow matrix. If that is a copy, it lasts through `multiply` and no other call. */
    troupe_matrix (*sum_rows)(struct device *device, troupe_matrix sum, troupe_matrix x);

    /* `out` is narrow, and x and its gradient are fp32. */
    void (*layer_norm)(struct device *device, const struct layer_norm *norm);
    void (*layer_norm_backward)(struct device *device, const struct layer_norm *norm,
                                troupe_matrix bias_gradient);

    void (*attention)(struct device *device, const struct fused_attention *attention);
    void (*attention_backward)(struct device *device, const struct fused_attention *attention);

    /* The outputs and the gradient are narrow. */
    void (*cross_entropy)(struct device *device, const struct loss *loss);

    /* As the plain one, in time that is linear in the tokens. */
    void (*embed_backward)(struct device *device, const struct embedding *embedding);
};
