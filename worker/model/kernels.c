/* The kernels of <troupe/model.h>: each checks its arguments, and hands them to the device. */
#include "worker/model/arguments.h"

static const struct sample_format *format_of(const struct pass *pass)
{
    return &pass->workload->model.format;
}

static void matmul(troupe_pass *handle, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    struct pass *pass = pass_of(handle);
    if (!argument_fits(pass, "troupe_matmul: a", a, a.rows, a.columns, TRANSPOSED | PARAMETER | NARROW) ||
        !argument_fits(pass, "troupe_matmul: b", b, a.columns, b.columns, TRANSPOSED | PARAMETER | NARROW) ||
        !argument_fits(pass, "troupe_matmul: c", c, a.rows, b.columns, NARROW))
        return;

    if (pass->fused)
        pass->fused->multiply(pass->device, &(struct product){c, a, b, .epilogue = EPILOGUE_NONE});
    else
        pass->device->ops->matmul(pass->device, c, a, b);
}

static void add_bias(troupe_pass *handle, troupe_matrix x, troupe_matrix bias, troupe_activation activation)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_add_bias: x", x, x) &&
        argument_fits(pass, "troupe_add_bias: bias", bias, 1, x.columns, PARAMETER))
        pass->device->ops->add_bias(pass->device, x, bias, activation == TROUPE_RELU);
}

static void relu_backward(troupe_pass *handle, troupe_matrix gradient, troupe_matrix output)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_relu_backward: output", output, output) &&
        argument_is_like(pass, "troupe_relu_backward: gradient", gradient, output))
        pass->device->ops->relu_backward(pass->device, gradient, output);
}

static void sum_rows(troupe_pass *handle, troupe_matrix sum, troupe_matrix x)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_sum_rows: x", x, x) &&
        argument_fits(pass, "troupe_sum_rows: sum", sum, 1, x.columns, PLAIN))
        pass->device->ops->sum_rows(pass->device, sum, x);
}

static void copy(troupe_pass *handle, troupe_matrix to, troupe_matrix from)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_copy: to", to, to) &&
        argument_fits(pass, "troupe_copy: from", from, to.rows, to.columns,
                      to.flags & TROUPE_ACCUMULATE ? PLAIN : PARAMETER))
        pass->device->ops->convert(pass->device, to, from);
}

static bool is_embedding(struct pass *pass, const struct embedding *embedding, unsigned may_be)
{
    const struct sample_format *format = format_of(pass);
    size_t width = embedding->out.columns;
    if (!format->is_sequence)
        call_result_fail(&pass->call_result, "an embedding needs samples of TROUPE_TOKENS");
    return argument_fits(pass, "the embedding: out", embedding->out, pass_rows(pass), width, PLAIN) &&
           argument_fits(pass, "the embedding: table", embedding->table, format->outputs, width, may_be) &&
           argument_fits(pass, "the embedding: positions", embedding->positions, format->inputs, width,
                         embedding->positions.type == embedding->table.type ? may_be : PLAIN);
}

static void embed(troupe_pass *handle, troupe_matrix out, troupe_matrix table, troupe_matrix positions)
{
    struct pass *pass = pass_of(handle);
    struct embedding embedding = {out, troupe_inputs(handle), table, positions};
    if (is_embedding(pass, &embedding, PARAMETER))
        pass->device->ops->embed(pass->device, &embedding);
}

static void embed_backward(troupe_pass *handle, troupe_matrix table, troupe_matrix positions,
                           troupe_matrix out)
{
    struct pass *pass = pass_of(handle);
    struct embedding embedding = {out, troupe_inputs(handle), table, positions};
    if (is_embedding(pass, &embedding, PLAIN))
        (pass->fused ? pass->fused->embed_backward : pass->device->ops->embed_backward)(pass->device,
                                                                                        &embedding);
}

static bool is_layer_norm(struct pass *pass, const struct layer_norm *norm)
{
    return argument_is_like(pass, "the layer norm: x", norm->x, norm->x) &&
           argument_is_like(pass, "the layer norm: out", norm->out, norm->x) &&
           argument_fits(pass, "the layer norm: gain", norm->gain, 1, norm->x.columns, PARAMETER);
}

static void layer_norm(troupe_pass *handle, troupe_matrix out, troupe_matrix x, troupe_matrix gain,
                       troupe_matrix bias)
{
    struct pass *pass = pass_of(handle);
    struct layer_norm norm = {out, x, gain, .bias = bias};
    if (is_layer_norm(pass, &norm) &&
        argument_fits(pass, "the layer norm: bias", bias, 1, x.columns, PARAMETER))
        pass->device->ops->layer_norm(pass->device, &norm);
}

static void layer_norm_backward(troupe_pass *handle, troupe_matrix x_gradient, troupe_matrix gain_gradient,
                                troupe_matrix out_gradient, troupe_matrix x, troupe_matrix gain)
{
    struct pass *pass = pass_of(handle);
    struct layer_norm norm = {out_gradient, x, gain, .x_gradient = x_gradient,
                              .gain_gradient = gain_gradient};
    if (is_layer_norm(pass, &norm) && argument_is_like(pass, "the layer norm: x_gradient", x_gradient, x) &&
        argument_is_like(pass, "the layer norm: gain_gradient", gain_gradient, gain))
        pass->device->ops->layer_norm_backward(pass->device, &norm);
}

static void gelu(troupe_pass *handle, troupe_matrix out, troupe_matrix x)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_gelu: x", x, x) && argument_is_like(pass, "troupe_gelu: out", out, x))
        pass->device->ops->gelu(pass->device, out, x);
}

static void gelu_backward(troupe_pass *handle, troupe_matrix gradient, troupe_matrix x)
{
    struct pass *pass = pass_of(handle);
    if (argument_is_like(pass, "troupe_gelu_backward: x", x, x) &&
        argument_is_like(pass, "troupe_gelu_backward: gradient", gradient, x))
        pass->device->ops->gelu_backward(pass->device, gradient, x);
}

static void attend(troupe_pass *handle, troupe_matrix out, troupe_matrix qkv, size_t heads)
{
    struct pass *pass = pass_of(handle);
    struct attention attention = {out, qkv, .heads = heads, .length = pass->length};
    if (arguments_fit_attention(pass, out, qkv, heads, PLAIN))
        pass->device->ops->attention(pass->device, &attention);
}

static void attend_backward(troupe_pass *handle, troupe_matrix qkv_gradient, troupe_matrix out_gradient,
                            troupe_matrix qkv, size_t heads)
{
    struct pass *pass = pass_of(handle);
    struct attention attention = {out_gradient, qkv, qkv_gradient, heads, pass->length};
    if (arguments_fit_attention(pass, out_gradient, qkv, heads, PLAIN) &&
        argument_is_like(pass, "attention: qkv_gradient", qkv_gradient, qkv))
        pass->device->ops->attention_backward(pass->device, &attention);
}

static void take_loss(troupe_pass *handle, troupe_matrix gradient, troupe_matrix outputs, bool of_classes)
{
    struct pass *pass = pass_of(handle);
    if (format_of(pass)->has_classes != of_classes)
        call_result_fail(&pass->call_result, "this loss needs targets of %s",
                         of_classes ? "TROUPE_CLASSES" : "TROUPE_VALUES");
    if (!argument_fits(pass, "the loss: outputs", outputs, pass_rows(pass), format_of(pass)->outputs,
                       of_classes ? NARROW : PLAIN) ||
        !argument_fits(pass, "the loss: gradient", gradient, outputs.rows, outputs.columns,
                       is_narrow(outputs) ? ONLY_NARROW : PLAIN))
        return;

    const struct device_ops *ops = pass->device->ops;
    struct loss loss = {gradient, outputs, troupe_targets(handle), pass->row_weight, pass->score};
    if (pass->score && pass->fused && is_narrow(outputs))
        pass->fused->cross_entropy(pass->device, &loss);
    else if (pass->score)
        (of_classes ? ops->cross_entropy : ops->squared_error)(pass->device, &loss);
    pass->outputs = outputs;
    pass->has_loss = true;
}

static void cross_entropy(troupe_pass *handle, troupe_matrix gradient, troupe_matrix outputs)
{
    take_loss(handle, gradient, outputs, true);
}

static void squared_error(troupe_pass *handle, troupe_matrix gradient, troupe_matrix outputs)
{
    take_loss(handle, gradient, outputs, false);
}

void kernels_offer(troupe_pass_api *api)
{
    api->matmul = matmul;
    api->add_bias = add_bias;
    api->relu_backward = relu_backward;
    api->sum_rows = sum_rows;
    api->cross_entropy = cross_entropy;
    api->squared_error = squared_error;
    api->copy = copy;
    api->embed = embed;
    api->embed_backward = embed_backward;
    api->layer_norm = layer_norm;
    api->layer_norm_backward = layer_norm_backward;
    api->gelu = gelu;
    api->gelu_backward = gelu_backward;
    api->attention = attend;
    api->attention_backward = attend_backward;
}
