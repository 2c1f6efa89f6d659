#include "worker/model/inference.h"

#include "base/machine.h"

static void upload_weights(struct inference *inference)
{
    enum { CHUNK = DEVICE_CHUNK_BYTES / sizeof(float) };
    const struct workload *workload = inference->pass.workload;
    struct device *device = inference->device;
    for (size_t tensor = 0; tensor < workload->model.tensor_count; tensor++) {
        float *start = (float *)inference->pass.parameters + inference->layout.placements[tensor].offset;
        for (size_t at = 0, count = workload->model.tensors[tensor].count; at < count; at += CHUNK) {
            struct range chunk = {at, size_min(CHUNK, count - at)};
            pretrained_read(&workload->weights, tensor, chunk,
                            device->ops->stage(device, start + at, chunk.count * sizeof(float)));
            device->ops->upload(device);
        }
    }
}

enum status inference_open(struct inference *inference, const struct workload *workload, size_t most_samples,
                           struct error *err)
{
    const JobSpec *job = workload->job;
    size_t share = divide_up((size_t)job->trainer->batch_size, (size_t)job->workers->max);
    size_t samples =
        job->trainer->micro_batch_size ? size_min(share, (size_t)job->trainer->micro_batch_size) : share;
    layout_make(&inference->layout, model_tensor_table(&workload->model), BUCKETS_BY_SIZE, 1, 1);

    struct device_settings settings = {machine_cores(), machine_cores(), .precision = TROUPE_FLOAT32};
    enum status status = workload->device->open(&settings, &inference->device, err);
    if (status != STATUS_OK)
        return status;

    struct pass *pass = &inference->pass;
    *pass = (struct pass){.workload = workload,
                          .layout = &inference->layout,
                          .precision = TROUPE_FLOAT32,
                          .micro_batch_size = size_min(samples, most_samples),
                          .device = inference->device};
    status = pass->device->ops->reserve(pass->device, 2 * pass_upload_bytes(pass) + DEVICE_CHUNK_BYTES, err);
    if (status == STATUS_OK)
        status = pass_open(pass, err);
    if (status == STATUS_OK)
        status = device_arena_allocate(&pass->arena, sizeof(struct score), &inference->score, err);
    if (status == STATUS_OK)
        status = device_arena_allocate(&pass->arena, inference->layout.length * sizeof(float),
                                       &pass->parameters, err);
    if (status == STATUS_OK)
        upload_weights(inference);
    return status;
}

void inference_close(struct inference *inference)
{
    pass_close(&inference->pass);
    if (inference->device)
        inference->device->ops->close(inference->device);
    layout_free(&inference->layout);
    text_free(&inference->outputs);
}

static enum status run_pass(struct inference *inference, const struct dataset *data, size_t first,
                            struct score *score, struct error *err)
{
    struct micro_batch micro_batch = {
        .positions = {first, size_min(inference->pass.micro_batch_size, data->samples - first)}};
    pass_load(&inference->pass, data, (struct order){.lane = {0, data->samples}}, micro_batch.positions);
    return pass_forward(&inference->pass, &micro_batch, score, err);
}

enum status inference_score(struct inference *inference, const struct dataset *data, struct score *out,
                            struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t at = 0; status == STATUS_OK && at < data->samples; at += inference->pass.micro_batch_size)
        status = run_pass(inference, data, at, inference->score, err);
    if (status == STATUS_OK)
        status = inference->device->ops->download(inference->device, out, inference->score, sizeof *out, err);
    if (status != STATUS_OK)
        return status;

    double rows = (double)(data->samples * sample_rows(&data->format));
    *out = (struct score){out->loss / rows, out->correct / rows};
    return STATUS_OK;
}

static enum status fetch_outputs(struct inference *inference, size_t first_row, troupe_matrix *out,
                                 struct error *err)
{
    *out = inference->pass.outputs;
    out->rows -= first_row;
    const float *source = (const float *)out->data + first_row * out->stride;
    size_t bytes = ((out->rows - 1) * out->stride + out->columns) * sizeof(float);
    text_truncate(&inference->outputs, 0);
    out->data = text_extend(&inference->outputs, bytes);
    return inference->device->ops->download(inference->device, out->data, source, bytes, err);
}

enum status inference_predict(struct inference *inference, const struct dataset *data, size_t first,
                              troupe_matrix *out, struct error *err)
{
    enum status status = run_pass(inference, data, first, NULL, err);
    return status == STATUS_OK ? fetch_outputs(inference, 0, out, err) : status;
}

enum status inference_continue(struct inference *inference, const int32_t *tokens, size_t count,
                               troupe_matrix *out, struct error *err)
{
    size_t length = size_min(count, inference->pass.workload->model.format.inputs);
    enum status status = pass_continue(&inference->pass, tokens + count - length, length, err);
    return status == STATUS_OK ? fetch_outputs(inference, length - 1, out, err) : status;
}
