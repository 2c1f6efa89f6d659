/* An NPY or IDX file as a table: the first dimension counts rows, and the others are flattened.
 * A plain file is mapped, so the workers of a node share it. A gzipped one is unpacked by each. */
#pragma once

#include "base/file.h"
#include "worker/data/header.h"

#include <stdint.h>

#define ARRAY_MOST_UNPACKED_BYTES ((size_t)4 << 30)

/* A zeroed one is closed. */
struct array {
    struct header header;
    size_t rows, columns;
    const unsigned char *data;
    struct mapping owned;
    bool is_unpacked;
};

/* Errors name the path. */
enum status array_open(const char *path, struct array *out, struct error *err);

/* The same for a file's contents, which it borrows. */
enum status array_parse(struct mapping file, struct array *out, struct error *err);

/* Takes bytes that have no header. */
struct array array_over(struct mapping bytes, struct element element, size_t columns);

void array_close(struct array *array);

double array_at(const struct array *array, size_t row, size_t column);
void array_read_row(const struct array *array, size_t row, float *out);

/* Asks the processor to fetch a row that will soon be read. */
void array_prefetch_row(const struct array *array, size_t row);

/* A row that holds NaN, an infinity or a number beyond single precision; `rows` if none does. */
size_t array_find_unusable_row(const struct array *array);

/* Stored values are hashed in two parts, because checkpoints of version 1 know only the first: up to 64 MiB
 * of them, evenly spread, and then the rest. */
enum digest_part { DIGEST_SAMPLE, DIGEST_REST };

uint64_t array_digest(const struct array *array, enum digest_part part, uint64_t seed);
