/* An array in an NPY, NPZ or IDX file, as rows: the first dimension counts them, and the others are
 * flattened. A plain file is mapped, so the workers of a node share it. A gzipped or NPZ one is unpacked by
 * each. */
#pragma once

#include "worker/data/format/header.h"
#include "worker/data/format/npz.h"

#include <stdint.h>

/* A zeroed one is closed. */
struct array {
    struct header header;
    size_t rows, columns;
    const unsigned char *data;
    struct contents contents;
};

/* Errors name the path. */
enum status array_open(const char *path, struct npz_choice choice, struct array *out, struct error *err);

/* As array_open, for a file's contents, which it takes even if it fails. */
enum status array_parse(struct contents file, struct npz_choice choice, struct array *out, struct error *err);

/* Takes contents that have no header. */
struct array array_over(struct contents contents, struct element element, size_t columns);

/* Whether the file begins as one of the three formats does, gzipped or not. */
bool array_detect(struct mapping file);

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
