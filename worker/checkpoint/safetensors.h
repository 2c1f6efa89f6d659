/* The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors' bytes. */
#pragma once

#include "base/file.h"
#include "worker/data/format/element.h"

enum { SAFETENSORS_MAX_HEADER_BYTES = 100 * 1000 * 1000 }; /* as the format has it */

/* Of the names and meanings of the tensors that troupe writes; kept in the file's metadata. */
#define WEIGHTS_FORMAT_KEY "troupe_format"
#define WEIGHTS_FORMAT_VERSION "1"

struct stored_tensor {
    char *name;
    size_t rank, shape[MAX_DIMENSIONS], count;
    struct element element;
    const unsigned char *data;
};

/* A zeroed one is closed. */
struct safetensors {
    struct stored_tensor *tensors; /* sorted by name */
    size_t count;
    struct json_t *metadata; /* may be NULL */
    struct mapping owned;
};

/* Errors name the path. */
enum status safetensors_open(const char *path, struct safetensors *out, struct error *err);

/* The same for a file's contents, which it borrows. */
enum status safetensors_parse(struct mapping file, struct safetensors *out, struct error *err);

void safetensors_close(struct safetensors *file);

/* NULL if the file's metadata has no such key. */
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* NULL if it is not there. */
const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name);

/* The first whose name is not before `name`, which may be one past the last. */
const struct stored_tensor *safetensors_seek(const struct safetensors *file, const char *name);

struct header_entry {
    const char *name, *dtype;
    const size_t *shape;
    size_t rank, bytes;
};

/* Appends what precedes the data of a file with these tensors, in this order. Their names must be UTF-8.
 * `metadata` has further keys, each followed by its value. */
void safetensors_write_entries(const struct header_entry *entries, size_t count,
                               const struct strings *metadata, struct text *out);
