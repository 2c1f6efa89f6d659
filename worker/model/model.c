#include "worker/model/model.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "plugins/loader/call_result.h"
#include "rpc/job/outputs.h"
#include "worker/device/device.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* These keep every later product of sizes far from overflow. */
#define MAX_PARAMETERS ((size_t)1 << 40)
#define MAX_COLUMNS ((size_t)1 << 30)
enum { MAX_TENSORS = 1 << 14, MAX_NAME_BYTES = 255 };

struct declaration {
    troupe_blueprint handle;
    struct model *model;
    bool begins_block; /* the next parameter does */
    struct call_result call_result;
};

static struct declaration *declaration_of(troupe_blueprint *handle)
{
    return CONTAINER_OF(handle, struct declaration, handle);
}

static bool is_width(size_t columns)
{
    return columns >= 1 && columns <= MAX_COLUMNS;
}

static void declare_samples(troupe_blueprint *handle, size_t inputs, troupe_target target, size_t outputs)
{
    struct declaration *declaration = declaration_of(handle);
    if (!is_width(inputs) || !is_width(outputs) || target < TROUPE_CLASSES || target > TROUPE_TOKENS)
        call_result_fail(&declaration->call_result,
                         "troupe_declare_samples needs a kind of target, and 1 to %zu inputs and outputs",
                         MAX_COLUMNS);
    declaration->model->format =
        (struct sample_format){inputs, outputs, target != TROUPE_VALUES, target == TROUPE_TOKENS};
}

static bool is_new_name(const struct model *model, const char *name)
{
    for (const char *c = name; *c; c++)
        if (!isgraph((unsigned char)*c))
            return false;
    return *name && strlen(name) <= MAX_NAME_BYTES && strcmp(name, "__metadata__") != 0 &&
           !model_find(model, name);
}

static troupe_tensor declare_parameter(troupe_blueprint *handle, const char *name, const size_t *shape,
                                       size_t rank, troupe_start start, double scale)
{
    struct declaration *declaration = declaration_of(handle);
    struct call_result *call_result = &declaration->call_result;
    struct model *model = declaration->model;
    size_t count = 0;
    if (!is_new_name(model, name))
        call_result_fail(call_result,
                         "the parameter %s needs a name of its own, in up to %d visible ASCII characters",
                         format_quoted(name).string, MAX_NAME_BYTES);
    else if (rank > MAX_DIMENSIONS || !shape_bytes(shape, rank, 1, &count) || count == 0)
        call_result_fail(call_result, "the parameter %s needs up to %d dimensions, none of them 0", name,
                         MAX_DIMENSIONS);
    else if (start < TROUPE_CONSTANT || start > TROUPE_NORMAL || !isfinite(scale))
        call_result_fail(call_result, "the parameter %s needs a kind of start and a finite scale", name);
    else if (count > MAX_PARAMETERS - model->parameter_count || model->tensor_count == MAX_TENSORS)
        call_result_fail(call_result, "%s passes the limit of 2^40 parameters in %d tensors", name,
                         MAX_TENSORS);
    if (call_result->failed)
        return -1;

    model->block_count += declaration->begins_block;
    struct tensor *tensor = APPEND(model->tensors, model->tensor_count);
    *tensor = (struct tensor){.name = string_copy(name),
                              .rank = rank,
                              .count = count,
                              .start = start,
                              .scale = scale,
                              .block = model->block_count};
    for (size_t i = 0; i < rank; i++)
        tensor->shape[i] = shape[i];
    model->parameter_count += count;
    model->entries = memory_grow(model->entries, model->tensor_count - 1, sizeof *model->entries);
    model->entries[model->tensor_count - 1] =
        (struct tensor_entry){tensor->name, .count = count, .begins_block = declaration->begins_block};
    declaration->begins_block = false;
    return (troupe_tensor)(model->tensor_count - 1);
}

static void declare_block(troupe_blueprint *handle)
{
    declaration_of(handle)->begins_block = true;
}

static troupe_buffer add_buffer(troupe_blueprint *handle, size_t columns, bool is_narrow)
{
    struct declaration *declaration = declaration_of(handle);
    if (!is_width(columns))
        call_result_fail(&declaration->call_result, "a buffer needs 1 to %zu columns, not %zu", MAX_COLUMNS,
                         columns);

    struct model *model = declaration->model;
    *APPEND(model->buffers, model->buffer_count) = (struct model_buffer){columns, is_narrow};
    model->has_narrow_buffers |= is_narrow;
    return (troupe_buffer)(model->buffer_count - 1);
}

static troupe_buffer declare_buffer(troupe_blueprint *handle, size_t columns)
{
    return add_buffer(handle, columns, false);
}

static troupe_buffer declare_narrow_buffer(troupe_blueprint *handle, size_t columns)
{
    return add_buffer(handle, columns, true);
}

static void declare_cpu_only(troupe_blueprint *handle)
{
    declaration_of(handle)->model->is_cpu_only = true;
}

static struct tensor *declared(troupe_blueprint *handle, troupe_tensor id)
{
    struct declaration *declaration = declaration_of(handle);
    if (id >= 0 && (size_t)id < declaration->model->tensor_count)
        return &declaration->model->tensors[id];
    call_result_fail(&declaration->call_result, "no parameter has the number %d", id);
    return NULL;
}

static void declare_alias(troupe_blueprint *handle, troupe_tensor id, const char *name)
{
    struct tensor *tensor = declared(handle, id);
    if (tensor)
        strings_add(&tensor->aliases, string_copy(name));
}

static void declare_croppable(troupe_blueprint *handle, troupe_tensor id)
{
    struct tensor *tensor = declared(handle, id);
    if (tensor)
        tensor->is_croppable = true;
}

static void declare_ignored(troupe_blueprint *handle, const char *glob)
{
    strings_add(&declaration_of(handle)->model->ignored, string_copy(glob));
}

static void declare_file(troupe_blueprint *handle, const char *name, const char *text)
{
    struct declaration *declaration = declaration_of(handle);
    struct error err;
    struct model *model = declaration->model;
    if (!call_result_note(&declaration->call_result, output_check_name(name, &err), &err))
        return;

    *APPEND(model->files, model->file_count) = (struct model_file){string_copy(name), string_copy(text)};
    if (strcmp(name, OUTPUT_CONFIG) == 0 && !model->config)
        model->config = string_copy(text);
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct declaration, handle.call)->call_result, format, arguments);
}

enum status model_declare(struct model *model, struct error *err)
{
    static const troupe_blueprint_api api = {
        declare_samples,   declare_parameter, declare_buffer, declare_cpu_only,      declare_alias,
        declare_croppable, declare_ignored,   declare_file,   declare_narrow_buffer, declare_block};
    typedef troupe_status(*declare_hook) TROUPE_ARGS_BLUEPRINT;
    declare_hook declare = (declare_hook)model->plugin.table.hooks[TROUPE_ID_declare].function;

    struct declaration declaration = {.handle = {{fail}, &api}, .model = model};
    plugin_enter(&model->plugin, TROUPE_ID_declare);
    troupe_status returned = declare(model->plugin.self, &declaration.handle);
    if (returned == TROUPE_OK && (model->format.inputs == 0 || model->tensor_count == 0))
        call_result_fail(&declaration.call_result, "must declare the samples and at least one parameter");
    return plugin_leave(&model->plugin, TROUPE_ID_declare, &declaration.call_result, returned, err);
}

const struct tensor *model_find(const struct model *model, const char *name)
{
    for (size_t i = 0; name && i < model->tensor_count; i++)
        if (strcmp(model->tensors[i].name, name) == 0)
            return &model->tensors[i];
    return NULL;
}

enum status model_find_sized(const struct model *model, const char *name, size_t count, size_t *index,
                             struct error *err)
{
    const struct tensor *tensor = model_find(model, name);
    if (!tensor)
        return error_set(err, STATUS_FAILED, "the model has no parameter %s",
                         format_quoted(name ? name : "").string);
    if (tensor->count != count)
        return error_set(err, STATUS_FAILED, "%s has %zu values, not %zu", name, tensor->count, count);
    *index = (size_t)(tensor - model->tensors);
    return STATUS_OK;
}

size_t model_sample_bytes(const struct model *model, uint32_t narrow_type)
{
    size_t bytes = (model->format.inputs + sample_target_width(&model->format)) * sizeof(float);
    for (size_t buffer = 0; buffer < model->buffer_count; buffer++) {
        troupe_matrix row = model_buffer_row(model, buffer, narrow_type);
        bytes += sample_rows(&model->format) * row.stride * type_size(row.type);
    }
    return bytes;
}

/* A vocabulary is seldom a round number, and tensor cores need rows that start at one. They are fastest if
 * that is a GPU's cache line, of 128 bytes. */
troupe_matrix model_buffer_row(const struct model *model, size_t buffer, uint32_t narrow_type)
{
    const struct model_buffer *ours = &model->buffers[buffer];
    uint32_t type = ours->is_narrow ? narrow_type : TROUPE_FLOAT32;
    size_t multiple = type != TROUPE_FLOAT32 ? 64 : model->format.is_sequence ? 16 : 1;
    return (troupe_matrix){
        NULL, 1, ours->columns, round_up(ours->columns, multiple), type, ours->is_narrow ? TROUPE_NARROW : 0};
}

void model_free(struct model *model)
{
    plugin_destroy(&model->plugin);
    for (size_t i = 0; i < model->tensor_count; i++) {
        free(model->tensors[i].name);
        strings_free(&model->tensors[i].aliases);
    }
    for (size_t i = 0; i < model->file_count; i++) {
        free(model->files[i].name);
        free(model->files[i].text);
    }
    strings_free(&model->ignored);
    free(model->files);
    free(model->config);
    free(model->tensors);
    free(model->entries);
    free(model->buffers);
    *model = (struct model){0};
}
