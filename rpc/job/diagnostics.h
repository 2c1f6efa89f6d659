/* Collects everything that is wrong with a job, as lines of "file:line: key: what is wrong". */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/job/node.h"

#include <stdbool.h>

/* Zeroed, it serves a job that came from no file, and its lines begin with the key. */
struct diagnostics {
    const char *file;      /* borrowed */
    struct node *document; /* owned; gives keys their lines */
    struct text lines;
    size_t count;
    char **keys; /* the keys that have errors */
    size_t key_count;
};

/* `key` is dotted. The line is its own, or that of the nearest section that has one. */
void diagnostics_add(struct diagnostics *diagnostics, const char *key, const char *format, ...)
    PRINTF_LIKE(3);

/* `line` may be 0 or LINE_COMMAND, and `key` empty. */
void diagnostics_add_at(struct diagnostics *diagnostics, int line, const char *key, const char *format, ...)
    PRINTF_LIKE(4);

/* Makes later checks skip `key`, as if it had an error. */
void diagnostics_suppress(struct diagnostics *diagnostics, const char *key);

/* Whether `key`, something inside it or something around it has an error. Checks that combine keys ask first,
 * so that one mistake is reported once. */
bool diagnostics_cover(const struct diagnostics *diagnostics, const char *key);

/* STATUS_INVALID with the lines as the message, or STATUS_OK if there are none. */
enum status diagnostics_status(const struct diagnostics *diagnostics, struct error *err);

void diagnostics_free(struct diagnostics *diagnostics);
