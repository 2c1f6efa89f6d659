#include "worker/checkpoint/checkpoint.h"

#include "base/memory.h"
#include "base/tree.h"
#include "rpc/job/manifest.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

char *checkpoint_part_name(const char *array, const char *tensor, size_t first)
{
    return string_format("%s/%s@%zu", array, tensor, first);
}

char *checkpoint_parameter_name(const char *tensor)
{
    return string_format("parameter/%s", tensor);
}

uint64_t checkpoint_checksum(struct mapping file, bool is_mapped)
{
    enum { PIECE_BYTES = 4 << 20 };
    XXH3_state_t *hash = memory_require(XXH3_createState());
    XXH3_64bits_reset(hash);
    for (size_t at = 0; at < file.size; at += PIECE_BYTES) {
        XXH3_64bits_update(hash, file.bytes + at, size_min(PIECE_BYTES, file.size - at));
        if (is_mapped)
            file_forget_pages(file);
    }

    uint64_t checksum = XXH3_64bits_digest(hash);
    XXH3_freeState(hash);
    return checksum;
}

static enum status check_file(struct mapping file, const StoredFile *listed, bool verify, struct error *err)
{
    if (file.size != listed->bytes)
        return error_set(err, STATUS_INVALID, "has %zu bytes, and the manifest says %" PRIu64, file.size,
                         listed->bytes);
    if (verify && checkpoint_checksum(file, true) != listed->checksum)
        return error_set(err, STATUS_INVALID, "its checksum is not the manifest's");
    return STATUS_OK;
}

/* The manifest lists these in the order of their indices. */
static enum status open_large_state(struct state_files *files, const char *path, struct error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set_errno(err, STATUS_INVALID, "open");
    *APPEND(files->descriptors, files->count) = fd;
    return STATUS_OK;
}

/* Takes the mapping, unless it fails. */
static enum status take_file(struct checkpoint *checkpoint, struct mapping file, const char *path,
                             struct error *err)
{
    const char *name = basename(path);
    if (strncmp(name, CHECKPOINT_LARGE_STATE, strlen(CHECKPOINT_LARGE_STATE)) == 0) {
        enum status status = open_large_state(&checkpoint->files, path, err);
        if (status == STATUS_OK)
            file_unmap(&file);
        return status;
    }
    if (strcmp(name, CHECKPOINT_STATE_FILE) != 0 || checkpoint->state) {
        struct safetensors shard;
        enum status status = safetensors_parse(file, &shard, err);
        shard.owned = file;
        if (status == STATUS_OK)
            *APPEND(checkpoint->shards, checkpoint->shard_count) = shard;
        return status;
    }

    checkpoint->state =
        message_unpack(&trainer_state__descriptor, (ProtobufCBinaryData){file.size, (uint8_t *)file.bytes});
    if (!checkpoint->state)
        return error_set(err, STATUS_INVALID, "is malformed");
    file_unmap(&file);
    return STATUS_OK;
}

static enum status open_file(struct checkpoint *checkpoint, const StoredFile *listed, bool verify,
                             struct error *err)
{
    char *path = path_join(checkpoint->folder, listed->name);
    struct mapping file;
    enum status status = file_map(path, &file, err);
    if (status == STATUS_OK) {
        status = check_file(file, listed, verify, err);
        if (status == STATUS_OK)
            status = take_file(checkpoint, file, path, err);
        if (status != STATUS_OK) {
            error_prefix(err, "%s", path);
            file_unmap(&file);
        }
    }
    free(path);
    return status;
}

struct weights_check {
    char *folder;
    enum status status;
    struct error *err;
};

static bool check_weights(void *context, const char *name, const struct stat *info)
{
    struct weights_check *check = context;
    struct safetensors weights;
    char *path = path_join(check->folder, name);
    if (check->status == STATUS_OK && S_ISREG(info->st_mode) &&
        (check->status = safetensors_open(path, &weights, check->err)) == STATUS_OK)
        safetensors_close(&weights);
    free(path);
    return true;
}

/* The manifest does not list these, but each one's header gives its size. */
static enum status check_saved_weights(const char *folder, struct error *err)
{
    struct weights_check check = {path_join(folder, OUTPUT_SAVED_WEIGHTS), .err = err};
    enum status status = tree_walk(check.folder, "", check_weights, &check, err);
    free(check.folder);
    return status == STATUS_OK && check.status == STATUS_OK ? STATUS_OK : STATUS_INVALID;
}

enum status checkpoint_open(const char *folder, bool verify, struct checkpoint *out, struct error *err)
{
    *out = (struct checkpoint){.folder = string_copy(folder)};
    enum status status = manifest_read(folder, &out->manifest, err);
    for (size_t i = 0; status == STATUS_OK && i < out->manifest->n_files; i++)
        status = open_file(out, out->manifest->files[i], verify, err);
    if (status == STATUS_OK && !out->state)
        status = error_set(err, STATUS_INVALID, "%s: its manifest lists no " CHECKPOINT_STATE_FILE, folder);
    if (status == STATUS_OK)
        status = check_saved_weights(folder, err);
    if (status != STATUS_OK)
        checkpoint_close(out);
    return status;
}

enum status checkpoint_open_newest(const char *path, struct checkpoint *out, struct text *passed_over,
                                   struct error *err)
{
    if (folder_holds(path, OUTPUT_MANIFEST) || folder_holds(path, CHECKPOINT_STATE_FILE))
        return checkpoint_open(path, true, out, err);

    char *folder =
        folder_holds(path, OUTPUT_CHECKPOINTS) ? path_join(path, OUTPUT_CHECKPOINTS) : string_copy(path);
    size_t count;
    int64_t *steps = output_list_checkpoints(folder, &count);
    enum status status = STATUS_INVALID;
    for (size_t i = 0; status != STATUS_OK && i < count; i++) {
        char *candidate = output_checkpoint(folder, steps[i]);
        status = checkpoint_open(candidate, true, out, err);
        if (status != STATUS_OK)
            text_printf(passed_over, "the checkpoint step-%" PRId64 " is damaged: %s\n", steps[i],
                        err->message);
        free(candidate);
    }

    if (status != STATUS_OK)
        error_format(err, "%s %s", path,
                     count > 0           ? "holds no checkpoint that is whole"
                     : path_exists(path) ? "holds no checkpoint"
                                         : "does not exist");
    free(steps);
    free(folder);
    return status;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        safetensors_close(&checkpoint->shards[i]);
    free(checkpoint->shards);
    state_files_close(&checkpoint->files);
    message_free(checkpoint->state);
    message_free(checkpoint->manifest);
    free(checkpoint->folder);
    *checkpoint = (struct checkpoint){0};
}

void checkpoint_forget_pages(const struct checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        file_forget_pages(checkpoint->shards[i].owned);
}

/* Copies what the shard has of `wanted`, and returns how much that was. `prefix` ends with the "@". */
static size_t read_shard(const struct safetensors *shard, const char *prefix, struct range wanted, float *out)
{
    size_t found = 0, length = strlen(prefix);
    for (const struct stored_tensor *part = safetensors_seek(shard, prefix);
         part < shard->tensors + shard->count && strncmp(part->name, prefix, length) == 0; part++) {
        char *end;
        struct range held = {strtoull(part->name + length, &end, 10), part->count};
        struct range both = range_overlap(held, wanted);
        if (*end || both.count == 0)
            continue;

        elements_read(part->element, part->data + (both.first - held.first) * part->element.size, both.count,
                      out + (both.first - wanted.first));
        found += both.count;
        file_forget_pages(shard->owned);
    }
    return found;
}

enum status checkpoint_read(const struct checkpoint *checkpoint, const char *array, const char *tensor,
                            struct range elements, float *out, struct error *err)
{
    char *prefix = string_format("%s/%s@", array, tensor);
    size_t found = 0;
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        found += read_shard(&checkpoint->shards[i], prefix, elements, out);
    free(prefix);

    if (found != elements.count)
        return error_set(err, STATUS_INVALID, "%s lacks part of the %s of %s", checkpoint->folder, array,
                         tensor);
    return STATUS_OK;
}

bool checkpoint_has_array(const struct checkpoint *checkpoint, const char *array)
{
    char *prefix = string_format("%s/", array);
    bool is_found = false;
    for (const struct safetensors *shard = checkpoint->shards;
         !is_found && shard < checkpoint->shards + checkpoint->shard_count; shard++) {
        const struct stored_tensor *part = safetensors_seek(shard, prefix);
        is_found = part < shard->tensors + shard->count && strncmp(part->name, prefix, strlen(prefix)) == 0;
    }
    free(prefix);
    return is_found;
}

enum status checkpoint_find_bytes(const struct checkpoint *checkpoint, char *name, ProtobufCBinaryData *out,
                                  struct error *err)
{
    const struct stored_tensor *entry = NULL;
    for (size_t i = 0; !entry && i < checkpoint->shard_count; i++)
        entry = safetensors_find(&checkpoint->shards[i], name);
    enum status status = entry ? STATUS_OK : error_set(err, STATUS_INVALID, "%s is missing", name);
    if (entry)
        *out = (ProtobufCBinaryData){entry->count * entry->element.size, (uint8_t *)entry->data};
    free(name);
    return status;
}

enum status checkpoint_choose(const JobSpec *job, struct checkpoint *checkpoint, bool *is_inherited,
                              struct error *err)
{
    *is_inherited = !checkpoint->state || (job->resumed_case && checkpoint->state->step <= job->resumed_step);
    enum status status = STATUS_OK;
    if (!checkpoint->state && *job->resume)
        status = path_exists(job->resume) /* another node may have it */
                     ? checkpoint_open(job->resume, true, checkpoint, err)
                     : error_set_errno(err, STATUS_FAILED, "--resume: %s", job->resume);
    if (status == STATUS_OK && !checkpoint->state && job->resumed_case)
        status = error_set(err, STATUS_FAILED, "--resume: no checkpoint is left that can be read");
    return status;
}
