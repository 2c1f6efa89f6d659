/* The headers of NPY and IDX files. */
#pragma once

#include "base/error.h"
#include "worker/data/element.h"

enum { HEADER_MOST_BYTES = 1 << 16 };

struct header {
    struct element element;
    size_t rank, shape[MOST_DIMENSIONS];
    bool fortran_order; /* the first index varies fastest */
    size_t size;        /* of the header itself */
    size_t file_size;   /* that it implies */
};

/* Tells the format by its first bytes. `bytes` may be only the file's start. */
enum status header_parse(const unsigned char *bytes, size_t size, struct header *out, struct error *err);
