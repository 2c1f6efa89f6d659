#include "worker/train/pass.h"

#include "base/memory.h"

#include <stdlib.h>

static struct pass *pass_of(troupe_pass *handle)
{
    return CONTAINER_OF(handle, struct pass, handle);
}

static const struct model *model_of(const struct pass *pass)
{
    return &pass->plan->workload->model;
}

/* Memory */

static troupe_matrix matrix_of(void *data, size_t rows, size_t columns)
{
    return (troupe_matrix){data, rows, columns, .stride = columns, .type = TROUPE_FLOAT32};
}

static size_t targets_offset(const struct sample_format *format, size_t samples)
{
    return round_up(samples * format->inputs, 32);
}

static size_t batch_bytes(const struct sample_format *format, size_t samples)
{
    return (targets_offset(format, samples) + samples * sample_target_width(format)) * sizeof(float);
}

static troupe_matrix get_inputs(troupe_pass *handle)
{
    struct pass *pass = pass_of(handle);
    return matrix_of(pass->batch, pass->positions.count, model_of(pass)->format.inputs);
}

static troupe_matrix get_targets(troupe_pass *handle)
{
    struct pass *pass = pass_of(handle);
    troupe_matrix targets =
        matrix_of(pass->batch + targets_offset(&model_of(pass)->format, pass->positions.count),
                  pass->positions.count, sample_target_width(&model_of(pass)->format));
    targets.type = model_of(pass)->format.has_classes ? TROUPE_INT32 : TROUPE_FLOAT32;
    return targets;
}

static bool is_declared(struct pass *pass, int32_t id, size_t count, const char *what)
{
    if (id < 0 || (size_t)id >= count)
        verdict_fail(&pass->verdict, "no %s has the number %d", what, id);
    return id >= 0 && (size_t)id < count;
}

static troupe_matrix get_buffer(troupe_pass *handle, troupe_buffer buffer)
{
    struct pass *pass = pass_of(handle);
    if (!is_declared(pass, buffer, model_of(pass)->buffer_count, "buffer"))
        return matrix_of(NULL, 0, 0);
    return matrix_of(pass->buffers[buffer], pass->positions.count, model_of(pass)->buffer_columns[buffer]);
}

static troupe_matrix tensor_matrix(const struct pass *pass, troupe_tensor id, float *data)
{
    const struct tensor *tensor = &model_of(pass)->tensors[id];
    size_t columns = tensor->rank > 0 ? tensor->shape[tensor->rank - 1] : 1;
    return matrix_of(data, tensor->count / columns, columns);
}

static troupe_matrix get_parameter(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    if (!is_declared(pass, tensor, model_of(pass)->tensor_count, "parameter"))
        return matrix_of(NULL, 0, 0);
    return tensor_matrix(pass, tensor, pass->parameters + pass->plan->layout.tensors[tensor].offset);
}

static bool may_touch_gradient(struct pass *pass, troupe_tensor tensor)
{
    if (!pass->in_backward)
        verdict_fail(&pass->verdict, "gradients are for backward");
    return is_declared(pass, tensor, model_of(pass)->tensor_count, "parameter") && !pass->verdict.failed;
}

static troupe_matrix get_gradient(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    struct error err;
    float *data = NULL;
    bool accumulate = false;
    if (!may_touch_gradient(pass, tensor) ||
        !verdict_note(&pass->verdict,
                      gradients_acquire(pass->gradients, (size_t)tensor, &data, &accumulate, &err), &err))
        return matrix_of(NULL, 0, 0);

    troupe_matrix gradient = tensor_matrix(pass, tensor, data);
    gradient.flags = accumulate ? TROUPE_ACCUMULATE : 0;
    return gradient;
}

static void gradient_done(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    struct error err;
    if (may_touch_gradient(pass, tensor))
        verdict_note(&pass->verdict, gradients_release(pass->gradients, (size_t)tensor, &err), &err);
}

/* Kernels */

/* Checks one argument of a kernel. Returns whether the pass is still good. */
static bool fits(struct pass *pass, const char *argument, troupe_matrix matrix, size_t rows, size_t columns,
                 bool may_be_transposed)
{
    bool is_transposed = matrix.flags & TROUPE_TRANSPOSED;
    if (matrix.rows != rows || matrix.columns != columns)
        verdict_fail(&pass->verdict, "%s is [%zu, %zu], but must be [%zu, %zu]", argument, matrix.rows,
                     matrix.columns, rows, columns);
    else if (is_transposed && !may_be_transposed)
        verdict_fail(&pass->verdict, "%s cannot be transposed", argument);
    else if (!matrix.data || rows == 0 || columns == 0 || matrix.type != TROUPE_FLOAT32 ||
             matrix.stride < (is_transposed ? rows : columns))
        verdict_fail(&pass->verdict, "%s is not a matrix of floats", argument);
    return !pass->verdict.failed;
}

static void matmul(troupe_pass *handle, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    struct pass *pass = pass_of(handle);
    if (fits(pass, "troupe_matmul: a", a, a.rows, a.columns, true) &&
        fits(pass, "troupe_matmul: b", b, a.columns, b.columns, true) &&
        fits(pass, "troupe_matmul: c", c, a.rows, b.columns, false))
        pass->device->ops->matmul(pass->device, c, a, b);
}

static void add_bias(troupe_pass *handle, troupe_matrix x, troupe_matrix bias, troupe_activation activation)
{
    struct pass *pass = pass_of(handle);
    if (fits(pass, "troupe_add_bias: x", x, x.rows, x.columns, false) &&
        fits(pass, "troupe_add_bias: bias", bias, 1, x.columns, false))
        pass->device->ops->add_bias(pass->device, x, bias, activation == TROUPE_RELU);
}

static void relu_backward(troupe_pass *handle, troupe_matrix gradient, troupe_matrix output)
{
    struct pass *pass = pass_of(handle);
    if (fits(pass, "troupe_relu_backward: output", output, output.rows, output.columns, false) &&
        fits(pass, "troupe_relu_backward: gradient", gradient, output.rows, output.columns, false))
        pass->device->ops->relu_backward(pass->device, gradient, output);
}

static void sum_rows(troupe_pass *handle, troupe_matrix sum, troupe_matrix x)
{
    struct pass *pass = pass_of(handle);
    if (fits(pass, "troupe_sum_rows: x", x, x.rows, x.columns, false) &&
        fits(pass, "troupe_sum_rows: sum", sum, 1, x.columns, false))
        pass->device->ops->sum_rows(pass->device, sum, x);
}

static void take_loss(troupe_pass *handle, troupe_matrix gradient, troupe_matrix outputs, bool of_classes)
{
    struct pass *pass = pass_of(handle);
    const struct sample_format *format = &model_of(pass)->format;
    if (format->has_classes != of_classes)
        verdict_fail(&pass->verdict, "this loss needs targets of %s",
                     of_classes ? "TROUPE_CLASSES" : "TROUPE_VALUES");
    if (!fits(pass, "the loss: outputs", outputs, pass->positions.count, format->outputs, false) ||
        !fits(pass, "the loss: gradient", gradient, pass->positions.count, format->outputs, false))
        return;

    struct loss loss = {gradient, outputs, get_targets(handle), pass->sample_weight, pass->score};
    (of_classes ? pass->device->ops->cross_entropy : pass->device->ops->squared_error)(pass->device, &loss);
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

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    verdict_vfail(&CONTAINER_OF(call, struct pass, handle.call)->verdict, format, arguments);
}

/* The trainer's side */

size_t pass_upload_bytes(const struct plan *plan)
{
    return batch_bytes(&plan->workload->model.format, plan->micro_batch_size);
}

enum status pass_open(struct pass *pass, struct error *err)
{
    static const troupe_pass_api api = {
        .inputs = get_inputs,
        .targets = get_targets,
        .buffer = get_buffer,
        .parameter = get_parameter,
        .gradient = get_gradient,
        .gradient_done = gradient_done,
        .matmul = matmul,
        .add_bias = add_bias,
        .relu_backward = relu_backward,
        .sum_rows = sum_rows,
        .cross_entropy = cross_entropy,
        .squared_error = squared_error,
    };
    const struct model *model = model_of(pass);
    pass->handle = (troupe_pass){{fail}, &api};
    pass->pool = (struct pool){.device = pass->device};
    pass->buffers = memory_new(model->buffer_count, sizeof *pass->buffers);

    enum status status = pool_allocate(&pass->pool, pass_upload_bytes(pass->plan), &pass->batch, err);
    for (size_t i = 0; status == STATUS_OK && i < model->buffer_count; i++)
        status = pool_allocate(&pass->pool,
                               pass->plan->micro_batch_size * model->buffer_columns[i] * sizeof(float),
                               &pass->buffers[i], err);
    return status;
}

void pass_close(struct pass *pass)
{
    pool_release(&pass->pool);
    free(pass->buffers);
    *pass = (struct pass){0};
}

void pass_load(struct pass *pass, const struct dataset *dataset, struct order order, struct range positions)
{
    if (pass->dataset == dataset && pass->order.key == order.key &&
        pass->order.lane.first == order.lane.first && pass->positions.first == positions.first &&
        pass->positions.count == positions.count)
        return;
    pass->dataset = dataset;
    pass->order = order;
    pass->positions = positions;

    struct device *device = pass->device;
    float *staged = device->ops->stage(device, pass->batch, batch_bytes(&dataset->format, positions.count));
    dataset_gather(dataset, order, positions, staged,
                   staged + targets_offset(&dataset->format, positions.count));
    device->ops->upload(device);
}

static enum status call_model(struct pass *pass, int hook, struct error *err)
{
    typedef troupe_status(*pass_hook) TROUPE_ARGS_PASS;
    const struct plugin *plugin = &model_of(pass)->plugin;
    pass->in_backward = hook == TROUPE_ID_backward;
    plugin_enter(plugin, hook);
    troupe_status returned = ((pass_hook)plugin->table.hooks[hook].function)(plugin->self, &pass->handle);

    if (returned == TROUPE_OK && !pass->has_loss)
        verdict_fail(&pass->verdict, "computed no loss");
    return plugin_leave(plugin, hook, &pass->verdict, returned, err);
}

enum status pass_forward(struct pass *pass, const struct stint *stint, struct score *scores,
                         struct error *err)
{
    pass->sample_weight = stint->weight;
    pass->score = scores + stint->score;
    pass->has_loss = false;
    return call_model(pass, TROUPE_ID_forward, err);
}

enum status pass_backward(struct pass *pass, struct error *err)
{
    return call_model(pass, TROUPE_ID_backward, err);
}
