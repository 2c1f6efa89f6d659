/* The two ways in which a new generation gets its state. Each is an attempt, which the engine ends with a
 * vote. Everyone in the generation calls the same one together. If it succeeds, then on each worker that
 * stays the active replica is the new one, and is current. Training thread only. */
#pragma once

#include "worker/elastic/client.h"
#include "worker/elastic/recovery_plan.h"
#include "worker/elastic/rendezvous.h"
#include "worker/elastic/replica.h"

struct recovery {
    const struct elastic_client *client;
    struct rendezvous *rendezvous;
    struct replicas *replicas;
    Progress *progress;
};

/* reshard.c: from the survivors, who are all at one boundary. Their old replicas stay. */
enum status recovery_reshard(const struct recovery *recovery, const struct recovery_plan *plan,
                             struct error *err);

/* restore.c: from the newest whole checkpoint, or the start. */
enum status recovery_restore(const struct recovery *recovery, struct error *err);

/* recovery.c: the steps that both take. */

/* Checks that all have loaded what `root` has, and has them number their votes as it does. */
enum status recovery_begin(const struct recovery *recovery, size_t root, struct error *err);

/* Adds the new generation's replica, with its memory. Not for a leaver. `old` is as for replicas_allocate. */
enum status recovery_add_replica(const struct recovery *recovery, const struct replica *old,
                                 struct replica **out, struct error *err);

/* Waits for the device. If it succeeds, all that this worker has received in the group is whole. */
enum status recovery_confirm(const struct process_group *group, struct device *device, struct error *err);
