/* The safetensors files that a job sends to its results. They are read and sent a piece at a time. Training
 * thread only. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/model/weights.h"

/* Sends what weights_read gives as that file, for a callback, and waits until the scheduler has it. */
enum status weights_send(const struct weights_source *source, struct actor *actor, const char *name,
                         struct error *err);

/* The same for one of the shards' arrays. All workers call it together, and rank 0 waits. */
enum status weights_send_array(const struct weights_source *source, size_t array, struct actor *actor,
                               const char *name, struct error *err);

/* Sends the final model in full precision, as several files and an index if it is over
 * trainer.max_shard_size. All workers call it together. */
enum status weights_send_final(const struct weights_source *source, struct actor *actor, struct error *err);

/* Sends the files that are needed beside weights, to use them. */
void weights_send_companions(const struct workload *workload, struct actor *actor);
