/* Finds the jobs that a user means by an id or a name. */
#pragma once

#include "cli/command.h"
#include "rpc/client/client.h"

struct job_ids {
    uint32_t *items;
    size_t count;
};

/* Appends them. The caller's own jobs are looked at first. NAME[INDEX] is one job of an array, and the
 * array's name is all its jobs if `takes_array`. An id is taken as it is. */
enum status jobs_find(struct client *client, const char *typed, enum job_naming naming, bool takes_array,
                      struct job_ids *out, struct error *err);

bool is_job_id(const char *typed);
