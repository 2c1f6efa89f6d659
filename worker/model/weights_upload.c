#include "worker/model/weights_upload.h"

#include "base/fault.h"
#include "rpc/job/outputs.h"
#include "rpc/job/weights_files.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"
#include "worker/zero/remote_reads.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CHUNK = DEVICE_CHUNK_BYTES / sizeof(float) };

#define NO_ARRAY SIZE_MAX

/* Weights on their way to the scheduler. */
struct upload {
    const struct weights_source *source;
    struct actor *actor;
    size_t array;      /* of the shards, or NO_ARRAY for what weights_read gives */
    bool is_callbacks; /* and not the final model */

    FileChunk chunk;
    struct text bytes;
};

/* One file */

static void list_metadata(const struct workload *workload, struct strings *out)
{
    if (workload->schema.column_count > 0) {
        strings_add(out, string_copy(METADATA_SCHEMA));
        strings_add(out, schema_to_json(&workload->schema, false));
    }
    if (workload->model.config) {
        strings_add(out, string_copy(METADATA_CONFIG));
        strings_add(out, string_copy(workload->model.config));
    }
}

static void write_header(const struct workload *workload, struct range tensors, struct text *out)
{
    struct header_entry *entries = memory_new(tensors.count, sizeof *entries);
    for (size_t i = 0; i < tensors.count; i++) {
        const struct tensor *tensor = &workload->model.tensors[tensors.first + i];
        entries[i] = (struct header_entry){tensor->name, "F32", tensor->shape, tensor->rank,
                                           tensor->count * sizeof(float)};
    }

    struct strings metadata = {0};
    list_metadata(workload, &metadata);
    safetensors_write_entries(entries, tensors.count, &metadata, out);
    strings_free(&metadata);
    free(entries);
}

static void send_bytes(struct upload *upload)
{
    upload->chunk.data = message_bytes(&upload->bytes);
    actor_send_file(upload->actor, &upload->chunk);
    upload->chunk.offset += upload->bytes.length;
    text_truncate(&upload->bytes, 0);
}

/* No later vote would notice if the last update overflowed, so the values are checked on their way. */
static enum status send_tensor(struct upload *upload, size_t index, struct error *err)
{
    const struct weights_source *source = upload->source;
    const struct tensor *tensor = &source->workload->model.tensors[index];
    for (size_t done = 0; done < tensor->count; done += CHUNK) {
        struct range chunk = {done, size_min(CHUNK, tensor->count - done)};
        float *values = text_extend(&upload->bytes, chunk.count * sizeof(float));
        enum status status =
            upload->array == NO_ARRAY
                ? weights_read(source, index, chunk, values, err)
                : remote_read(source->store, source->group, upload->array, index, chunk, values, err);
        if (status != STATUS_OK)
            return status;

        for (size_t i = 0; i < chunk.count; i++)
            if (!isfinite(values[i]))
                return error_set(err, STATUS_FAILED, "after step %" PRId64 ", %s is not finite", source->step,
                                 tensor->name);
        if (upload->bytes.length >= STREAM_CHUNK_BYTES)
            send_bytes(upload);
    }
    return STATUS_OK;
}

static enum status send_file(struct upload *upload, const char *name, struct range tensors, struct error *err)
{
    file_chunk__init(&upload->chunk);
    upload->chunk.name = (char *)name;
    upload->chunk.is_kept_in_checkpoints = upload->is_callbacks;
    write_header(upload->source->workload, tensors, &upload->bytes);

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < tensors.count; i++)
        status = send_tensor(upload, tensors.first + i, err);

    upload->chunk.last = true;
    if (status == STATUS_OK) {
        FAULT_POINT("save");
        send_bytes(upload);
    }
    text_free(&upload->bytes);
    return status;
}

static void send_text(struct actor *actor, const char *name, const char *text)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
    chunk.last = true;
    actor_send_file(actor, &chunk);
}

void weights_send_companions(const struct workload *workload, struct actor *actor)
{
    for (size_t i = 0; i < workload->model.file_count; i++)
        send_text(actor, workload->model.files[i].name, workload->model.files[i].text);
    if (workload->schema.column_count == 0)
        return;

    char *json = schema_to_json(&workload->schema, true), *text = string_format("%s\n", json);
    send_text(actor, OUTPUT_SCHEMA, text);
    free(text);
    free(json);
}

/* A callback's file */

/* It waits, because the callback's state will outlive this worker and say that the weights are saved. */
static enum status send_for_callback(const struct weights_source *source, size_t array, struct actor *actor,
                                     const char *name, struct error *err)
{
    const struct workload *workload = source->workload;
    weights_send_companions(workload, actor);
    enum status status = mapped_files_check(&workload->mapped_data, err);
    if (status == STATUS_OK)
        status = send_file(&(struct upload){source, actor, array, .is_callbacks = true}, name,
                           (struct range){0, workload->model.tensor_count}, err);
    return status == STATUS_OK ? actor_flush(actor, err) : status;
}

enum status weights_send(const struct weights_source *source, struct actor *actor, const char *name,
                         struct error *err)
{
    return send_for_callback(source, NO_ARRAY, actor, name, err);
}

enum status weights_send_array(const struct weights_source *source, size_t array, struct actor *actor,
                               const char *name, struct error *err)
{
    enum status status =
        source->group->rank == 0 ? send_for_callback(source, array, actor, name, err) : STATUS_OK;
    return status == STATUS_OK ? remote_reads_serve(source->store, source->group, err) : status;
}

/* The final model */

/* As in transformers, a tensor that is over the limit has a file of its own. The caller frees the result. */
static struct range *split_into_files(const struct workload *workload, size_t *count)
{
    size_t limit = (size_t)workload->job->trainer->max_shard_size, bytes = 0;
    struct range *files = NULL;
    *count = 0;
    for (size_t i = 0; i < workload->model.tensor_count; i++) {
        size_t more = workload->model.tensors[i].count * sizeof(float);
        if (i == 0 || (limit > 0 && bytes + more > limit)) {
            *APPEND(files, *count) = (struct range){i, 0};
            bytes = 0;
        }
        files[*count - 1].count++;
        bytes += more;
    }
    return files;
}

/* The index goes last, so a folder that has it has them all. */
static enum status send_with_index(struct upload *upload, const struct range *files, size_t count,
                                   struct error *err)
{
    const struct model *model = &upload->source->workload->model;
    json_t *places = json_object();
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        char *name = string_format("model-%05zu-of-%05zu.safetensors", i + 1, count);
        for (size_t j = 0; j < files[i].count; j++)
            json_object_set_new(places, model->tensors[files[i].first + j].name, json_string(name));
        status = send_file(upload, name, files[i], err);
        free(name);
    }

    json_t *index = json_pack("{s:{s:I, s:s}, s:o}", "metadata", "total_size",
                              (json_int_t)model->parameter_count * (json_int_t)sizeof(float),
                              WEIGHTS_FORMAT_KEY, WEIGHTS_FORMAT_VERSION, "weight_map", places);
    char *text = memory_require(json_dumps(index, JSON_INDENT(2)));
    if (status == STATUS_OK)
        send_text(upload->actor, WEIGHTS_INDEX, text);
    free(text);
    json_decref(index);
    return status;
}

static enum status send_model(struct upload *upload, struct error *err)
{
    size_t count;
    struct range *files = split_into_files(upload->source->workload, &count);
    weights_send_companions(upload->source->workload, upload->actor);
    enum status status = count == 1 ? send_file(upload, OUTPUT_MODEL, files[0], err)
                                    : send_with_index(upload, files, count, err);
    free(files);
    return status;
}

enum status weights_send_final(const struct weights_source *source, struct actor *actor, struct error *err)
{
    const struct partition *partition = source->store->partition;
    bool needs_shards = partition->cuts_parameters || partition->sharding->precision != TROUPE_FLOAT32;
    enum status status = collective_fence(source->group->collective, "the saving of the weights", err);
    if (status == STATUS_OK && source->group->rank == 0)
        status = send_model(&(struct upload){source, actor, .array = needs_shards ? STATE_WEIGHTS : NO_ARRAY},
                            err);
    return status == STATUS_OK && needs_shards ? remote_reads_serve(source->store, source->group, err)
                                               : status;
}
