/* Where a worker leaves its parts of checkpoints while the scheduler is away. They lie on the node's disk,
 * and the node agent returns them, so they outlive the worker.
 *
 *     SCRATCH/outbox/WORKER-GENERATION-STEP/   the part's files, and its report
 *
 * Each function takes the job's scratch folder. Any thread. */
#pragma once

#include "base/file.h"
#include "rpc/client/client.h"

/* `contents` has the bytes of each of the part's files, or is NULL if those are in a shared folder already.
 */
enum status outbox_add(const char *scratch, uint32_t worker, const CheckpointPart *part,
                       const struct mapping *contents, struct error *err);

/* Leaves the worker's newest `keep` parts, and any that the node has begun to send. The others' files in the
 * folder of checkpoints `shared` go too, unless that is NULL. */
void outbox_prune(const char *scratch, uint32_t worker, size_t keep, const char *shared);

/* `scratch` may be NULL. */
bool outbox_has_parts(const char *scratch, uint32_t worker);

/* Sends every worker's, oldest first, and removes those that the scheduler has taken or refused. Returns
 * whether it removed any. */
bool outbox_return(const char *scratch, struct client *client, uint32_t job);
