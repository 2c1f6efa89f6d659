/* Files and paths. Every error names the path. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stddef.h>

struct mapping {
    const unsigned char *bytes;
    size_t size;
};

/* Maps a regular file for reading. Processes that map one file share its pages. */
enum status file_map(const char *path, struct mapping *out, struct error *err);

/* Accepts a zeroed mapping. */
void file_unmap(struct mapping *mapping);

/* Appends the file, which may be a pipe, to `out`. More than `limit` bytes are refused. */
enum status file_read(const char *path, size_t limit, struct text *out, struct error *err);

/* `path` is only for the error. */
enum status file_write(int fd, const char *path, const void *bytes, size_t size, struct error *err);

/* As mkdir -p. */
enum status folder_create(const char *path, struct error *err);

/* The caller frees each result. */
char *path_join(const char *folder, const char *path); /* an absolute `path` stands alone */
char *path_absolute(const char *path);
char *path_folder(const char *path);
char *path_of_program(void);
char *path_in_library(const char *name); /* in ../lib/troupe from the program, wherever that was moved */
