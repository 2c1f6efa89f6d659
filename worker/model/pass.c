#include "worker/model/pass.h"

#include <stdlib.h>

static const struct model *model_of(const struct pass *pass)
{
    return &pass->workload->model;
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
    const struct sample_format *format = &model_of(pass)->format;
    troupe_matrix inputs =
        matrix_of(pass->batch, pass->positions.count, format->is_sequence ? pass->length : format->inputs);
    inputs.type = format->is_sequence ? TROUPE_INT32 : TROUPE_FLOAT32;
    return inputs;
}

static troupe_matrix get_targets(troupe_pass *handle)
{
    struct pass *pass = pass_of(handle);
    const struct sample_format *format = &model_of(pass)->format;
    troupe_matrix targets =
        matrix_of(pass->batch + targets_offset(format, pass->positions.count), pass->positions.count,
                  format->has_classes ? pass->length : format->outputs);
    targets.type = format->has_classes ? TROUPE_INT32 : TROUPE_FLOAT32;
    return targets;
}

static bool is_declared(struct pass *pass, int32_t id, size_t count, const char *what)
{
    if (id < 0 || (size_t)id >= count)
        call_result_fail(&pass->call_result, "no %s has the number %d", what, id);
    return id >= 0 && (size_t)id < count;
}

static troupe_matrix get_buffer(troupe_pass *handle, troupe_buffer buffer)
{
    struct pass *pass = pass_of(handle);
    if (!is_declared(pass, buffer, model_of(pass)->buffer_count, "buffer"))
        return matrix_of(NULL, 0, 0);
    troupe_matrix matrix = model_buffer_row(model_of(pass), (size_t)buffer, pass_narrow_type(pass));
    matrix.data = pass->buffers[buffer];
    matrix.rows = pass_rows(pass);
    return matrix;
}

static troupe_matrix tensor_matrix(const struct pass *pass, troupe_tensor id, void *data)
{
    const struct tensor *tensor = &model_of(pass)->tensors[id];
    size_t columns = tensor->rank > 0 ? tensor->shape[tensor->rank - 1] : 1;
    troupe_matrix matrix = matrix_of(data, tensor->count / columns, columns);
    matrix.flags = (uint32_t)tensor->block << MATRIX_BLOCK_SHIFT;
    return matrix;
}

static void move_to_block(struct pass *pass, size_t block)
{
    struct error err;
    pass->block = block;
    if (pass->blocks && !pass->call_result.failed)
        call_result_note(&pass->call_result, gathered_blocks_move_to(pass->blocks, block, &err), &err);
}

static bool has_left_block(const struct pass *pass, const struct tensor *tensor)
{
    return tensor->block > 0 &&
           (pass->in_backward ? tensor->block > pass->block : tensor->block < pass->block);
}

/* The order is checked at every stage, so that a model which runs at one also runs at stage 3. */
static void enter_block_of(struct pass *pass, troupe_tensor id)
{
    const struct tensor *tensor = &model_of(pass)->tensors[id];
    if (has_left_block(pass, tensor))
        call_result_fail(&pass->call_result,
                         "asked for %s after a parameter of %s block; declare it before the first block",
                         tensor->name, pass->in_backward ? "an earlier" : "a later");
    else if (tensor->block > 0)
        move_to_block(pass, tensor->block);
}

static troupe_matrix get_parameter(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    if (!is_declared(pass, tensor, model_of(pass)->tensor_count, "parameter"))
        return matrix_of(NULL, 0, 0);

    struct error err;
    const struct placement *placement = &pass->layout->placements[tensor];
    enter_block_of(pass, tensor);
    call_result_note(&pass->call_result, pending_gather_await(&pass->gather, placement->bucket, &err), &err);
    size_t offset = placement->offset * type_size(pass->precision);
    troupe_matrix parameter =
        tensor_matrix(pass, tensor,
                      pass->blocks ? gathered_blocks_parameter(pass->blocks, (size_t)tensor)
                                   : (char *)pass->parameters + offset);
    parameter.type = pass->precision;
    return parameter;
}

static bool may_touch_gradient(struct pass *pass, troupe_tensor tensor)
{
    if (!pass->in_backward)
        call_result_fail(&pass->call_result, "gradients are for backward");
    return is_declared(pass, tensor, model_of(pass)->tensor_count, "parameter") && !pass->call_result.failed;
}

static troupe_matrix get_gradient(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    struct error err;
    float *data = NULL;
    bool accumulate = false;
    if (may_touch_gradient(pass, tensor))
        enter_block_of(pass, tensor);
    if (pass->call_result.failed ||
        !call_result_note(&pass->call_result,
                          gradients_acquire(pass->gradients, (size_t)tensor, &data, &accumulate, &err), &err))
        return matrix_of(NULL, 0, 0);

    troupe_matrix gradient = tensor_matrix(pass, tensor, data);
    gradient.flags |= accumulate ? TROUPE_ACCUMULATE : 0;
    return gradient;
}

static void gradient_done(troupe_pass *handle, troupe_tensor tensor)
{
    struct pass *pass = pass_of(handle);
    struct error err;
    if (may_touch_gradient(pass, tensor) && !has_left_block(pass, &model_of(pass)->tensors[tensor]))
        enter_block_of(pass, tensor);
    if (!pass->call_result.failed)
        call_result_note(&pass->call_result, gradients_release(pass->gradients, (size_t)tensor, &err), &err);
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct pass, handle.call)->call_result, format, arguments);
}

/* The loop's side */

size_t pass_upload_bytes(const struct pass *pass)
{
    return batch_bytes(&model_of(pass)->format, pass->micro_batch_size);
}

enum status pass_open(struct pass *pass, struct error *err)
{
    const struct model *model = model_of(pass);
    pass->api = (troupe_pass_api){
        .inputs = get_inputs,
        .targets = get_targets,
        .buffer = get_buffer,
        .parameter = get_parameter,
        .gradient = get_gradient,
        .gradient_done = gradient_done,
    };
    kernels_offer(&pass->api);
    layers_offer(&pass->api);
    pass->handle = (troupe_pass){{fail}, &pass->api};
    pass->loss_scale = 1;

    size_t rows = pass->micro_batch_size * sample_rows(&model->format);
    pass->arena = (struct device_arena){.device = pass->device};
    pass->buffers = memory_new(model->buffer_count, sizeof *pass->buffers);

    enum status status = device_arena_allocate(&pass->arena, pass_upload_bytes(pass), &pass->batch, err);
    for (size_t i = 0; status == STATUS_OK && i < model->buffer_count; i++) {
        troupe_matrix row = model_buffer_row(model, i, pass_narrow_type(pass));
        status = device_arena_allocate(&pass->arena, rows * row.stride * type_size(row.type),
                                       &pass->buffers[i], err);
    }
    return status;
}

void pass_close(struct pass *pass)
{
    device_arena_release(&pass->arena);
    pending_gather_free(&pass->gather);
    free(pass->buffers);
    *pass = (struct pass){0};
}

void pass_forget_parameters(struct pass *pass)
{
    if (pass->blocks)
        gathered_blocks_forget(pass->blocks);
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
    pass->length = sample_rows(&dataset->format);

    struct device *device = pass->device;
    float *staged = device->ops->stage(device, pass->batch, batch_bytes(&dataset->format, positions.count));
    pass->is_unreadable = dataset_gather(dataset, order, positions, staged,
                                         staged + targets_offset(&dataset->format, positions.count),
                                         &pass->read_error) != STATUS_OK;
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
        call_result_fail(&pass->call_result, "computed no loss");
    if (returned == TROUPE_OK)
        move_to_block(pass, pass->in_backward ? 1 : model_of(pass)->block_count);
    return plugin_leave(plugin, hook, &pass->call_result, returned, err);
}

enum status pass_forward(struct pass *pass, const struct micro_batch *micro_batch, struct score *scores,
                         struct error *err)
{
    if (pass->is_unreadable)
        return error_set(err, STATUS_INVALID, "%s", pass->read_error.message);

    pass->row_weight = micro_batch->weight * pass->loss_scale / (float)pass->length;
    pass->score = scores ? scores + micro_batch->score : NULL;
    pass->has_loss = false;
    pass->block = 0;
    enum status status = pass->blocks ? gathered_blocks_begin(pass->blocks, err) : STATUS_OK;
    return status == STATUS_OK ? call_model(pass, TROUPE_ID_forward, err) : status;
}

enum status pass_backward(struct pass *pass, struct error *err)
{
    return call_model(pass, TROUPE_ID_backward, err);
}

enum status pass_skip(struct pass *pass, bool has_backward, struct error *err)
{
    if (!pass->blocks)
        return STATUS_OK;

    enum status status = gathered_blocks_begin(pass->blocks, err);
    if (status == STATUS_OK)
        status = gathered_blocks_move_to(pass->blocks, model_of(pass)->block_count, err);
    return status == STATUS_OK && has_backward ? gathered_blocks_move_to(pass->blocks, 1, err) : status;
}

enum status pass_continue(struct pass *pass, const int32_t *tokens, size_t count, struct error *err)
{
    pass->dataset = NULL;
    pass->positions = (struct range){0, 1};
    pass->length = count;
    device_upload(pass->device, pass->batch, tokens, count * sizeof *tokens);
    return pass_forward(pass, &(struct micro_batch){0}, NULL, err);
}
