/* Lets one worker read what lies in other workers' shards, though they do not know that it will. They call
 * remote_reads_serve before their next collective. Either may be part of an attempt. Training thread only. */
#pragma once

#include "worker/collective/process_group.h"
#include "worker/zero/shard_store.h"

/* Copies part of one tensor's array to the host. `group` is the one that the store was made for. */
enum status remote_read(const struct shard_store *store, const struct process_group *group, size_t array,
                        size_t tensor, struct range elements, float *out, struct error *err);

/* Answers the others' reads, and returns once all workers are in this call. */
enum status remote_reads_serve(const struct shard_store *store, const struct process_group *group,
                               struct error *err);
