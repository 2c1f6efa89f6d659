/* Copies this worker's part of a checkpoint to the host, for the writer to store while training goes on. */
#pragma once

#include "worker/checkpoint/shard_image.h"
#include "worker/elastic/client.h"
#include "worker/zero/shard_store.h"

/* Appends the contents of its shard's file. The client's `save` may add to `files`. */
enum status snapshot_take(const struct shard_store *store, const struct elastic_client *client,
                          struct shard_image *out, struct state_files *files, struct error *err);
