/* Creating, listing, locking and removing folders. Every error names the path. */
#pragma once

#include "base/error.h"
#include "base/string_list.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* As mkdir -p. */
enum status folder_create(const char *path, struct error *err);

/* As folder_create, but only its owner can enter a folder that is new. */
enum status folder_create_private(const char *path, struct error *err);

/* As folder_create_private, even if the folder is not new. Another user's folder is an error. */
enum status folder_make_private(const char *path, struct error *err);

/* Creates the parent folders of a file. */
enum status path_prepare(const char *path, struct error *err);

/* Syncs a folder's entries to the disk, as a rename needs. */
enum status folder_sync(const char *path, struct error *err);

/* Locks the folder against other processes for as long as *fd is open. Fails at once if it is locked, and
 * names the holder as "another <by_whom>". */
enum status folder_lock(const char *path, const char *by_whom, int *fd, struct error *err);

bool folder_holds(const char *folder, const char *name);

/* These take the names directly in a folder that match an extended glob, such as !(a|b). The list is in
 * version order, so step-9 comes before step-10. */
void folder_list(const char *folder, const char *glob, struct strings *out);
size_t folder_count(const char *folder, const char *glob);
void folder_remove_matching(const char *folder, const char *glob);

/* As rm -rf, without following links. */
void path_remove(const char *path);

/* The free bytes on the path's disk, less a small reserve for everything else. */
uint64_t disk_free_bytes(const char *path);
