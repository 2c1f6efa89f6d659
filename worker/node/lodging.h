/* A job's folder on this node, which its workers here share and run in. It is furnished from the cache of
 * uploads. */
#pragma once

#include "rpc/files/chunks.h"

struct lodging {
    struct lodging *next;
    uint32_t job;
    char *folder;
    size_t users;
    int64_t idle_since;

    size_t next_file; /* to put there */
    uint64_t offset;  /* within it */
};

/* Does a little of the work each time, so that the agent stays awake. Sets *is_done. A command gets copies,
 * which it may change; others get links. */
enum status lodging_furnish(struct lodging *lodging, const char *cache, const SpawnOrder *order,
                            bool *is_done, struct error *err);

/* Adds the files that a command has made or changed, and appends a line to `notes` if some are over the
 * limit. */
void lodging_list_changes(const struct lodging *lodging, struct chunk_reader *reader, struct text *notes);
