/* A file of FileEntries that only grows, where a name's latest entry counts.
 *
 * Version 1 is a row of records: four bytes of length, little-endian, and then a FileList with that version.
 * A record that a crash has cut short is dropped. */
#pragma once

#include "base/error.h"
#include "base/string_map.h"
#include "rpc/proto/files.pb-c.h"

#include <stdbool.h>

/* Adds to `entries`, whose values entry_free frees. Sets *identity, unless that is NULL, to a copy of the
 * latest that a record has. A file that is absent is empty. */
enum status list_file_read(const char *path, struct string_map *entries, char **identity, struct error *err);

/* Creates the file, and its folder, if need be. Sets the list's version. */
enum status list_file_append(const char *path, FileList *list, struct error *err);

/* Takes the entry. */
void entries_put(struct string_map *entries, FileEntry *entry);
