/* A text file as UTF-8, however it was saved: with a byte order mark, in UTF-16, UTF-32 or Windows-1252, or
 * gzipped. */
#pragma once

#include "base/file.h"

struct decoded {
    struct mapping text, owned; /* the caller unmaps `owned` */
};

enum status decode_file(const char *path, struct decoded *out, struct error *err);
