/* The end of what a worker has written to one stream, and the part of that which tells of a failure. */
#pragma once

#include "base/text.h"

#include <stdbool.h>

/* Returns whether a Python traceback begins in those bytes. */
bool last_output_add(struct text *kept, const void *bytes, size_t size);

/* The caller frees both. Neither has a character that would act on a terminal. */
struct excerpt {
    char *lines;      /* the traceback, or else the last lines */
    char *summary;    /* the exception, or else the last line */
    bool names_error; /* that line calls itself one */
};

/* It quotes stderr, unless that is empty or only stdout ends with an error. */
struct excerpt last_output_excerpt(const struct text *output, const struct text *errors, bool has_traceback);
