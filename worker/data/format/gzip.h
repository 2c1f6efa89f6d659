/* Gzip, with any number of members. */
#pragma once

#include "base/error.h"
#include "base/file.h"

#include <stdbool.h>

bool gzip_detect(struct mapping file);

/* Unpacks up to `capacity` bytes of the start, and returns how many. */
size_t gzip_peek(struct mapping file, unsigned char *out, size_t capacity);

/* Unpacks all of it, which may be at most `limit` bytes, and verifies its checksums. The caller unmaps *out.
 */
enum status gzip_unpack(struct mapping file, size_t limit, struct mapping *out, struct error *err);
