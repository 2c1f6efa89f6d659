/* The headers of NPY and IDX files. */
#pragma once

#include "base/file.h"
#include "worker/data/format/element.h"

enum { HEADER_MAX_BYTES = 1 << 16 };

struct header {
    struct element element;
    size_t rank, shape[MAX_DIMENSIONS];
    bool fortran_order; /* the first index varies fastest */
    size_t size;        /* of the header itself */
    size_t file_size;   /* that it implies */
};

/* For all three, `file` may be only the file's start. */
bool header_is_npy(struct mapping file);
bool header_is_idx(struct mapping file);
enum status header_parse(struct mapping file, struct header *out, struct error *err);

/* Appends the header of an NPY file in C order, of one or two dimensions. `type` is numpy's, as "<f4". */
void header_write_npy(const char *type, const size_t *shape, size_t rank, struct text *out);
