/* A worker's log. One that outgrows its limit keeps its beginning and its end, with a notice between them of
 * how much was dropped. Offsets count all that was ever written, so a reader's stay valid. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

struct log_entry {
    const void *bytes;
    size_t size;
    int64_t time;
};

/* Nothing from the offset `unread` on is dropped, even if the log must stay over its limit for that. `times`
 * is the path for log_times.h, or NULL. */
enum status log_append(const char *path, const char *times, struct log_entry entry, uint64_t unread,
                       struct error *err);

/* Returns the bytes read, which are 0 at its end, and moves *offset on. What was dropped reads as the notice.
 */
size_t log_read(const char *path, uint64_t *offset, void *buffer, size_t capacity);

/* The offset of its end. */
uint64_t log_length(const char *path);

/* An offset after which it has at least that many lines, if it has so many at all. */
uint64_t log_find_tail(const char *path, uint64_t lines);
