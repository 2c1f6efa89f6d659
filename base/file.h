/* Reading, writing and mapping files. Every error names the path. */
#pragma once

#include "base/error.h"
#include "base/folder.h"
#include "base/path.h"
#include "base/text.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct mapping {
    const unsigned char *bytes;
    size_t size;
};

/* Maps a regular file for reading. Processes that map one file share its pages. */
enum status file_map(const char *path, struct mapping *out, struct error *err);

/* The same for one that is open. `path` is only for the error. */
enum status file_map_open(int fd, const char *path, struct mapping *out, struct error *err);

/* Pages that have been read count as this process's memory until they are given back. They can be read again.
 */
void file_forget_pages(struct mapping mapping);

/* Accepts a zeroed mapping. */
void file_unmap(struct mapping *mapping);

bool mapping_begins_with(struct mapping mapping, const char *bytes, size_t size);

/* Appends the file, which may be a pipe, to `out`. More than `limit` bytes are an error. */
enum status file_read(const char *path, size_t limit, struct text *out, struct error *err);

/* Returns the bytes read: 0 at the file's end, or if it cannot be read. */
size_t file_read_at(const char *path, uint64_t offset, void *buffer, size_t capacity);

/* 0 if the file does not exist. */
size_t file_size(const char *path);

bool files_are_equal(const char *a, const char *b);

/* `path` is only for the error. */
enum status file_write(int fd, const char *path, const void *bytes, size_t size, struct error *err);

/* Creates the file, which must not exist. With `is_durable`, it is on the disk when this returns. */
enum status file_create(const char *path, const void *bytes, size_t size, bool is_durable, struct error *err);

/* Opens an empty file for reading and writing, which is gone once it is closed. */
enum status file_create_unnamed(const char *folder, int *fd, struct error *err);

/* Appends all of the bytes or none, so that a full disk leaves no half line. Creates the file and its folder
 * if necessary, and sets *size to the file's size. */
enum status file_append(const char *path, const void *bytes, size_t count, size_t *size, struct error *err);

/* Replaces the file atomically. Only its owner can read it, and it is on the disk when this returns. */
enum status file_replace_private(const char *path, const struct text *contents, struct error *err);

/* Copies all of one open file into an empty one, whose `path` is only for the error. */
enum status file_copy(int from, int to, const char *path, struct error *err);

/* Replaces `path` with a hard link to `source`, or with a copy if a link is not possible. */
enum status file_link(const char *source, const char *path, struct error *err);
