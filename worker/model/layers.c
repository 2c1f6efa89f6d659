/* The layers of <troupe/model.h>. Each checks its arguments, and then runs the device's fused kernels if the
 * pass has them, or else several plain ones. */
#include "worker/model/arguments.h"

/* `matrix`, if it is given, must be shaped as `other`. */
static bool is_absent_or_like(struct pass *pass, const char *argument, const troupe_matrix *matrix,
                              troupe_matrix other, unsigned may_be)
{
    return !matrix || argument_fits(pass, argument, *matrix, other.rows, other.columns, may_be);
}

static bool is_overwritten(struct pass *pass, const char *argument, troupe_matrix matrix)
{
    if (matrix.flags & TROUPE_ACCUMULATE)
        call_result_fail(&pass->call_result, "%s cannot have TROUPE_ACCUMULATE", argument);
    return !pass->call_result.failed;
}

/* Linear layers */

static bool is_linear(struct pass *pass, troupe_matrix x, troupe_matrix weight, troupe_matrix bias)
{
    return argument_fits(pass, "the linear layer: x", x, x.rows, weight.rows, ONLY_NARROW) &&
           argument_fits(pass, "the linear layer: bias", bias, 1, weight.columns, PARAMETER);
}

static void multiply_plainly(struct device *device, const struct product *product)
{
    const struct device_ops *ops = device->ops;
    troupe_matrix sum = product->epilogue == EPILOGUE_BIAS_GELU ? product->extra : product->c;
    if (product->epilogue == EPILOGUE_BIAS_RESIDUAL) {
        ops->convert(device, sum, product->extra);
        sum.flags |= TROUPE_ACCUMULATE;
    }
    ops->matmul(device, sum, product->a, product->b);

    if (product->bias.data)
        ops->add_bias(device, sum, product->bias, false);
    if (product->epilogue == EPILOGUE_BIAS_GELU)
        ops->gelu(device, product->c, sum);
    if (product->epilogue == EPILOGUE_GELU_BACKWARD)
        ops->gelu_backward(device, sum, product->extra);
}

static void multiply(struct pass *pass, const struct product *product)
{
    if (!pass->call_result.failed)
        (pass->fused ? pass->fused->multiply : multiply_plainly)(pass->device, product);
}

static void linear(troupe_pass *handle, troupe_matrix out, troupe_matrix x, troupe_layer layer,
                   const troupe_matrix *residual, const troupe_matrix *before_gelu)
{
    struct pass *pass = pass_of(handle);
    struct product product = {out, x, troupe_parameter(handle, layer.weight), EPILOGUE_BIAS,
                              .bias = troupe_parameter(handle, layer.bias)};
    if (residual || before_gelu) {
        product.epilogue = residual ? EPILOGUE_BIAS_RESIDUAL : EPILOGUE_BIAS_GELU;
        product.extra = *(residual ? residual : before_gelu);
    }
    if (product.extra.data && product.extra.data == out.data)
        call_result_fail(&pass->call_result, "the linear layer: out needs memory of its own");

    if (is_linear(pass, x, product.b, product.bias) &&
        argument_fits(pass, "the linear layer: out", out, x.rows, product.b.columns,
                      residual ? PLAIN : ONLY_NARROW) &&
        is_absent_or_like(pass, "the linear layer: residual", residual, out, PLAIN) &&
        is_absent_or_like(pass, "the linear layer: before_gelu", before_gelu, out, ONLY_NARROW) &&
        is_overwritten(pass, "the linear layer: out", out) &&
        is_overwritten(pass, "the linear layer: before_gelu", before_gelu ? *before_gelu : out))
        multiply(pass, &product);
}

/* Returns `out_gradient` as the products after it should read it. */
static troupe_matrix finish_bias(struct pass *pass, troupe_tensor bias, troupe_matrix out_gradient)
{
    troupe_matrix gradient = troupe_gradient(&pass->handle, bias);
    if (pass->call_result.failed)
        return out_gradient;

    if (pass->fused)
        out_gradient = pass->fused->sum_rows(pass->device, gradient, out_gradient);
    else
        pass->device->ops->sum_rows(pass->device, gradient, out_gradient);
    troupe_gradient_done(&pass->handle, bias);
    return out_gradient;
}

/* One gradient is done before the next is asked for, so that no more buckets are open than need be. */
static void linear_backward(troupe_pass *handle, troupe_matrix x_gradient, troupe_matrix out_gradient,
                            troupe_matrix x, troupe_layer layer, const troupe_matrix *before_gelu)
{
    struct pass *pass = pass_of(handle);
    troupe_matrix weight = troupe_parameter(handle, layer.weight);
    if (!is_linear(pass, x, weight, troupe_parameter(handle, layer.bias)) ||
        !argument_fits(pass, "the linear layer: out_gradient", out_gradient, x.rows, weight.columns,
                       NARROW) ||
        !argument_fits(pass, "the linear layer: x_gradient", x_gradient, x.rows, x.columns, ONLY_NARROW) ||
        !is_absent_or_like(pass, "the linear layer: before_gelu", before_gelu, x, ONLY_NARROW) ||
        !is_overwritten(pass, "the linear layer: x_gradient", x_gradient))
        return;

    out_gradient = finish_bias(pass, layer.bias, out_gradient);
    multiply(pass, &(struct product){troupe_gradient(handle, layer.weight), troupe_transposed(x),
                                     out_gradient, .epilogue = EPILOGUE_NONE});
    troupe_gradient_done(handle, layer.weight);
    multiply(pass, &(struct product){x_gradient, out_gradient, troupe_transposed(weight),
                                     before_gelu ? EPILOGUE_GELU_BACKWARD : EPILOGUE_NONE,
                                     .extra = before_gelu ? *before_gelu : (troupe_matrix){0}});
}

/* Layer norms */

static bool is_norm(struct pass *pass, const struct layer_norm *norm)
{
    troupe_matrix x = norm->x;
    return argument_is_like(pass, "the layer norm: x", x, x) &&
           argument_fits(pass, "the layer norm: out", norm->out, x.rows, x.columns, ONLY_NARROW) &&
           argument_fits(pass, "the layer norm: gain", norm->gain, 1, x.columns, PARAMETER) &&
           argument_fits(pass, "the layer norm: bias", norm->bias, 1, x.columns, PARAMETER);
}

static void norm(troupe_pass *handle, troupe_matrix out, troupe_matrix x, troupe_layer layer)
{
    struct pass *pass = pass_of(handle);
    struct layer_norm task = {out, x, troupe_parameter(handle, layer.weight),
                              .bias = troupe_parameter(handle, layer.bias)};
    if (is_norm(pass, &task))
        (pass->fused ? pass->fused->layer_norm : pass->device->ops->layer_norm)(pass->device, &task);
}

static void norm_backward(troupe_pass *handle, troupe_matrix x_gradient, troupe_matrix out_gradient,
                          troupe_matrix x, troupe_layer layer)
{
    struct pass *pass = pass_of(handle);
    struct layer_norm task = {out_gradient, x, troupe_parameter(handle, layer.weight),
                              troupe_parameter(handle, layer.bias), .x_gradient = x_gradient};
    if (!is_norm(pass, &task) || !argument_is_like(pass, "the layer norm: x_gradient", x_gradient, x))
        return;

    if (pass->fused) {
        troupe_matrix bias_gradient = troupe_gradient(handle, layer.bias);
        task.gain_gradient = troupe_gradient(handle, layer.weight);
        if (!pass->call_result.failed)
            pass->fused->layer_norm_backward(pass->device, &task, bias_gradient);
        troupe_gradient_done(handle, layer.bias);
    } else {
        finish_bias(pass, layer.bias, out_gradient);
        task.gain_gradient = troupe_gradient(handle, layer.weight);
        if (!pass->call_result.failed)
            pass->device->ops->layer_norm_backward(pass->device, &task);
    }
    troupe_gradient_done(handle, layer.weight);
}

/* Attention. The plain kernels need neither the statistics nor the forward pass's output. */

static bool is_attention(struct pass *pass, const struct fused_attention *attention, troupe_matrix statistics)
{
    return arguments_fit_attention(pass, attention->out, attention->qkv, attention->heads, ONLY_NARROW) &&
           argument_fits(pass, "attention: statistics", statistics, pass_rows(pass), attention->heads,
                         PLAIN) &&
           is_overwritten(pass, "attention: out", attention->out);
}

static void flash_attention(troupe_pass *handle, troupe_matrix out, troupe_matrix statistics,
                            troupe_matrix qkv, size_t heads)
{
    struct pass *pass = pass_of(handle);
    struct fused_attention task = {out, qkv, .statistics = statistics.data, heads, pass->length};
    if (!is_attention(pass, &task, statistics))
        return;

    if (pass->fused)
        pass->fused->attention(pass->device, &task);
    else
        pass->device->ops->attention(pass->device,
                                     &(struct attention){out, qkv, .heads = heads, pass->length});
}

static void flash_attention_backward(troupe_pass *handle, troupe_matrix qkv_gradient,
                                     troupe_matrix out_gradient, troupe_matrix out, troupe_matrix statistics,
                                     troupe_matrix qkv, size_t heads)
{
    struct pass *pass = pass_of(handle);
    struct fused_attention task = {out,   qkv,         out_gradient, qkv_gradient, statistics.data,
                                   heads, pass->length};
    if (!is_attention(pass, &task, statistics) ||
        !argument_fits(pass, "attention: out_gradient", out_gradient, out.rows, out.columns, ONLY_NARROW) ||
        !argument_fits(pass, "attention: qkv_gradient", qkv_gradient, qkv.rows, qkv.columns, ONLY_NARROW))
        return;

    if (pass->fused)
        pass->fused->attention_backward(pass->device, &task);
    else
        pass->device->ops->attention_backward(
            pass->device, &(struct attention){out_gradient, qkv, qkv_gradient, heads, pass->length});
}

void layers_offer(troupe_pass_api *api)
{
    api->linear = linear;
    api->linear_backward = linear_backward;
    api->norm = norm;
    api->norm_backward = norm_backward;
    api->flash_attention = flash_attention;
    api->flash_attention_backward = flash_attention_backward;
}
