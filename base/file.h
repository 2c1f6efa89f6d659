/* Files and paths. Every error names the path. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"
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

/* Accepts a zeroed mapping. */
void file_unmap(struct mapping *mapping);

bool mapping_begins_with(struct mapping mapping, const char *bytes, size_t size);

/* Appends the file, which may be a pipe, to `out`. More than `limit` bytes are refused. */
enum status file_read(const char *path, size_t limit, struct text *out, struct error *err);

/* Returns the bytes read: 0 at the file's end, or if it cannot be read. */
size_t file_read_at(const char *path, uint64_t offset, void *buffer, size_t capacity);

/* `path` is only for the error. */
enum status file_write(int fd, const char *path, const void *bytes, size_t size, struct error *err);

/* As mkdir -p. */
enum status folder_create(const char *path, struct error *err);

/* The same, but if it is new only its owner can enter it. */
enum status folder_create_private(const char *path, struct error *err);

/* The same even if it is not new. One of another user's is refused. */
enum status folder_make_private(const char *path, struct error *err);

/* Creates the file, which must not exist. With `is_durable`, it is on the disk when this returns. */
enum status file_create(const char *path, const void *bytes, size_t size, bool is_durable, struct error *err);

/* Puts a folder's entries on the disk, as after a rename. */
enum status folder_sync(const char *path, struct error *err);

/* All or nothing, so that a full disk leaves no half line. Creates the file and its folder if need be, and
 * sets *size to the file's. */
enum status file_append(const char *path, const void *bytes, size_t count, size_t *size, struct error *err);

/* Copies all of one open file into an empty one, whose `path` is only for the error. */
enum status file_copy(int from, int to, const char *path, struct error *err);

/* Replaces `path` with a hard link to `source`, or where that cannot be with a copy. */
enum status file_link(const char *source, const char *path, struct error *err);

bool files_are_equal(const char *a, const char *b);

/* What can be written there while a little is left for everything else. */
uint64_t disk_spare_bytes(const char *path);

/* Those names directly in a folder that match an extended glob, as !(a|b), with numbers in their order. */
void folder_list(const char *folder, const char *glob, struct strings *out);
size_t folder_count(const char *folder, const char *glob);
void folder_remove_matching(const char *folder, const char *glob);

/* Locks it against other processes for as long as *fd is open. Fails at once if it is locked. */
enum status folder_lock(const char *path, const char *by_whom, int *fd, struct error *err);

/* Creates the folders on the way to a file. */
enum status path_prepare(const char *path, struct error *err);

/* 0 if it is not there. */
size_t file_size(const char *path);

/* Replaces the file in one step. Only its owner can read it, and it is on the disk when this returns. */
enum status file_replace_private(const char *path, const struct text *contents, struct error *err);

/* As rm -rf, without following links. */
void path_remove(const char *path);

/* TMPDIR, or else /var/tmp, which unlike /tmp is seldom memory and outlasts a reboot. */
const char *path_temporary(void);

bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool paths_are_one(const char *a, const char *b); /* they lead to one file or folder */
bool folder_holds(const char *folder, const char *name);

/* Whether it is relative and made only of plain names, and so stays inside any folder. */
bool path_is_confined(const char *path);

/* The caller frees each result. */
char *path_join(const char *folder, const char *path); /* an absolute `path` stands alone */
char *path_absolute(const char *path);
char *path_folder(const char *path);
char *path_of_program(void);
char *path_installed(const char *path);  /* from the folder above the program's, wherever that was moved */
char *path_in_library(const char *name); /* in lib/troupe there */

/* Names the troupe command, in a process that is some other program. Borrows `path` for good. */
void path_set_program(const char *path);
