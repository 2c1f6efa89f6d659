/* When each piece of a log was written. The file is a row of records of two 64-bit numbers in the machine's
 * byte order: the offset at which a piece ends, as logs.h counts them, and its time in Unix microseconds. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A time that cannot be written is lost, and its piece gets the next one's. */
void log_times_append(const char *path, uint64_t end, int64_t time);

/* Forgets the pieces that end between those offsets. */
void log_times_drop(const char *path, uint64_t from, uint64_t to);

struct log_pieces {
    uint32_t *bytes;
    int64_t *times; /* 0 where none is known */
    size_t count;
};

/* The pieces that make up that part of the log. The caller frees both lists. */
struct log_pieces log_times_read(const char *path, uint64_t from, uint64_t to);
