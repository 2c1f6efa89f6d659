#include "rpc/job/manifest.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/version.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

enum { MAX_MANIFEST_BYTES = 1 << 20, NEWEST_FORMAT = CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_BLOCKS };

enum status manifest_write(const char *folder, const CheckpointPart *whole, struct error *err)
{
    struct text json = {0};
    text_printf(&json, "{\"format\": %d, \"troupe\": \"%s\", \"step\": %" PRId64 ", \"files\": [",
                whole->format ? whole->format : CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_ARRAYS, TROUPE_VERSION,
                whole->step);
    for (size_t i = 0; i < whole->n_files; i++)
        text_printf(&json, "%s\n  {\"name\": \"%s\", \"bytes\": %" PRIu64 ", \"xxh3\": \"%016" PRIx64 "\"}",
                    i ? "," : "", whole->files[i]->name, whole->files[i]->bytes, whole->files[i]->checksum);
    text_printf(&json, "\n]}\n");

    char *path = path_join(folder, OUTPUT_MANIFEST);
    unlink(path); /* a scheduler may have died just here */
    enum status status = file_create(path, json.data, json.length, true, err);
    free(path);
    text_free(&json);
    return status;
}

static bool read_file_entry(json_t *entry, CheckpointPart *whole)
{
    const char *name, *checksum;
    json_int_t bytes;
    if (json_unpack(entry, "{s:s, s:I, s:s}", "name", &name, "bytes", &bytes, "xxh3", &checksum) != 0 ||
        !path_is_confined(name) || strchr(name, '/'))
        return false;

    StoredFile *file = *APPEND(whole->files, whole->n_files) = message_create(&stored_file__descriptor);
    file->name = string_copy(name);
    file->bytes = (uint64_t)bytes;
    file->checksum = strtoull(checksum, NULL, 16);
    return true;
}

static enum status read_json(json_t *root, CheckpointPart *whole, struct error *err)
{
    json_int_t format = json_integer_value(json_object_get(root, "format")), step = 0;
    if (format > NEWEST_FORMAT)
        return error_set(err, STATUS_INVALID, "has the format %lld, and this troupe reads up to %d", format,
                         NEWEST_FORMAT);

    json_t *files = NULL;
    bool good = format > 0 && json_unpack(root, "{s:I, s:o}", "step", &step, "files", &files) == 0;
    for (size_t i = 0; good && i < json_array_size(files); i++)
        good = read_file_entry(json_array_get(files, i), whole);
    whole->step = step;
    whole->format = (CheckpointFormat)format;
    return good ? STATUS_OK : error_set(err, STATUS_INVALID, "is not a checkpoint's manifest");
}

enum status manifest_read(const char *folder, CheckpointPart **out, struct error *err)
{
    char *path = path_join(folder, OUTPUT_MANIFEST);
    struct text bytes = {0};
    *out = message_create(&checkpoint_part__descriptor);

    enum status status = file_read(path, MAX_MANIFEST_BYTES, &bytes, err);
    if (status == STATUS_OK) {
        json_t *root = json_loadb(text_string(&bytes), bytes.length, 0, NULL);
        status = read_json(root, *out, err);
        if (status != STATUS_OK)
            error_prefix(err, "%s", path);
        json_decref(root);
    }
    if (status != STATUS_OK) {
        message_free(*out);
        *out = NULL;
    }
    text_free(&bytes);
    free(path);
    return status;
}

static enum status check_size(const char *path, const StoredFile *listed, struct error *err)
{
    char last;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    off_t size = fd >= 0 ? lseek(fd, 0, SEEK_END) : -1;
    enum status status = size >= 0 && (size == 0 || pread(fd, &last, 1, size - 1) == 1)
                             ? STATUS_OK
                             : error_set_errno(err, STATUS_FAILED, "read %s", path);
    if (status == STATUS_OK && (uint64_t)size != listed->bytes)
        status = error_set(err, STATUS_FAILED, "%s has %lld bytes, and %" PRIu64 " were written", path,
                           (long long)size, listed->bytes);
    if (fd >= 0)
        close(fd);
    return status;
}

/* The file is read and not mapped, because a bad sector must not end the scheduler. */
static enum status check_checksum(const char *path, const StoredFile *listed, struct error *err)
{
    enum { PIECE_BYTES = 1 << 20 };
    char *piece = memory_new(PIECE_BYTES, 1);
    XXH3_state_t *state = memory_require(XXH3_createState());
    XXH3_64bits_reset(state);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t length = -1;
    while (fd >= 0 && (length = read(fd, piece, PIECE_BYTES)) > 0)
        XXH3_64bits_update(state, piece, (size_t)length);

    enum status status = length == 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "read %s", path);
    if (status == STATUS_OK && XXH3_64bits_digest(state) != listed->checksum)
        status = error_set(err, STATUS_FAILED, "%s does not hold what was written", path);
    if (fd >= 0)
        close(fd);
    XXH3_freeState(state);
    free(piece);
    return status;
}

typedef enum status file_check(const char *path, const StoredFile *listed, struct error *err);

static enum status check_each(const char *folder, const CheckpointPart *whole, file_check *check,
                              struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < whole->n_files; i++) {
        char *path = path_join(folder, whole->files[i]->name);
        status = check(path, whole->files[i], err);
        free(path);
    }
    return status;
}

enum status manifest_check_files(const char *folder, const CheckpointPart *whole, struct error *err)
{
    return check_each(folder, whole, check_size, err);
}

enum status manifest_check_checksums(const char *folder, const CheckpointPart *whole, struct error *err)
{
    return check_each(folder, whole, check_checksum, err);
}
