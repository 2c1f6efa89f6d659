/* The elastic engine lets a training loop go on when workers are lost or added. The loop is its client, and
 * drives it by one rule: every shared operation is an attempt, and then a numbered vote.
 *
 *     do {
 *         status = attempt(elastic_group(engine), err);        // moves data, and can be done again
 *         status = elastic_vote(engine, status, &ballot, err);
 *     } while (status == STATUS_RETRY);                        // the group is new
 *     // With STATUS_OK every survivor has the data, and gets here exactly once.
 *
 * Every worker makes the same operations in the same order, and changes its state only after a vote. So after
 * a failure the survivors are at most one vote apart. They regroup inside whichever of these functions they
 * are in. If any of them passed the vote, it hands the tally to the others, who pass too. Otherwise all try
 * again. No update is ever repeated, so the engine need not know what one does.
 *
 * Shards move, newcomers enter and leavers go only at a boundary: a place that the client marks, where its
 * state is at rest and from which a newcomer can go on. If a failure comes elsewhere, the survivors first go
 * on to the next boundary by themselves, and a lost worker's mirrors stand in for it.
 *
 * Any function that returns a status may regroup, and so may return:
 *
 *     STATUS_RETRY        nothing has changed since the latest vote; the group and the replica may be new
 *     STATUS_REJOIN       this worker's state is void, as after a rollback: unwind, and call elastic_join
 *     STATUS_INTERRUPTED  this worker has been stopped, as when the job ends or scales it away
 *
 * Training thread only. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/elastic/client.h"
#include "worker/elastic/replica.h"
#include "worker/elastic/vote.h"
#include "worker/telemetry/profile.h"

struct elastic;

struct elastic_settings {
    struct actor *actor;
    struct device *device; /* with DEVICE_CHUNK_BYTES reserved */
    struct profile *profile;
    int64_t timeout_ms; /* the job's recovery.timeout */
    size_t min_workers, kept_checkpoints;
    bool is_traced;
};

struct elastic_settings elastic_settings_of(const JobSpec *job, struct actor *actor, struct device *device,
                                            struct profile *profile);

/* Borrows what both point to, and takes the actor's calls and handlers. The caller owns the result. */
struct elastic *elastic_create(const struct elastic_settings *settings, const struct elastic_client *client);

/* Accepts NULL. */
void elastic_destroy(struct elastic *engine);

/* Waits for a group, and for this worker's state: from survivors through the client's `load`, or else through
 * its `restore`. The client then goes to the position that it was given. */
enum status elastic_join(struct elastic *engine, struct error *err);

/* Tells the scheduler how this worker's training ended, and waits until the actor is stopped. After that, no
 * collective succeeds, but the parameters can be read. To succeed, the client must have marked a boundary
 * after its last operation, since newcomers may be waiting for one. */
void elastic_finish(struct elastic *engine, enum status status, const struct error *err);

/* Before a client's last vote, if its own work is over. Its wait then counts against no other worker. */
void elastic_note_done(struct elastic *engine);

/* In place of elastic_finish, for a process that exits by itself. It does not wait, and `result` goes with
 * the reply. Survivors may leave short of a boundary: the scheduler then stops any newcomers. */
void elastic_leave(struct elastic *engine, enum status status, const struct text *result,
                   const struct error *err);

/* Operations */

/* `attempt` is the attempt's status. Unless that is STATUS_OK no ballot is cast, and this is elastic_recover.
 */
enum status elastic_vote(struct elastic *engine, enum status attempt, const struct ballot *ballot,
                         struct error *err);

/* After STATUS_BROKEN, from an attempt or anything else that uses the group, it regroups. It returns any
 * other status as it is. */
enum status elastic_recover(struct elastic *engine, enum status status, struct error *err);

/* In an attempt that has failed: this worker's state cannot be trusted, so it counts as lost. The regroup
 * then returns STATUS_REJOIN. */
void elastic_void_state(struct elastic *engine);

/* An attempt: makes every worker's parameters the weights of the shards. With STATE_IN_ARRAYS it needs no
 * vote if a boundary comes next, since a reshard gathers them again. The client then passes over a
 * STATUS_BROKEN. */
enum status elastic_gather(struct elastic *engine, struct error *err);

/* Boundaries */

/* Marks one. Its number is the same on every worker, and grows, except that the latest may be marked again
 * before any vote has changed the state. Only an attempt that directly follows a boundary may reduce
 * gradients. Until the first, a failure restores the job. It never returns STATUS_RETRY. */
enum status elastic_boundary(struct elastic *engine, uint64_t number, struct error *err);

/* Says, straight after a vote, that the client has changed no state. If the vote followed a boundary, the
 * worker is still there, and STATUS_RETRY means to go back to it. */
void elastic_keep_boundary(struct elastic *engine);

/* At a boundary, once the client has set sharding.trains_frozen: makes room for those gradients. */
enum status elastic_unfreeze(struct elastic *engine, struct error *err);

/* At a boundary: if the latest stop votes ask for a pause or an interrupt, it leaves the generation, and
 * waits for the next. That is how a job grows, shrinks and stops without a failure. */
enum status elastic_yield(struct elastic *engine, struct error *err);

/* Whether they ask for either. */
bool elastic_is_yielding(const struct elastic *engine);

/* Whether they ask for an interrupt, so that the client can take a last checkpoint first. */
bool elastic_is_interrupted(const struct elastic *engine);

/* Whether this worker has been asked to stop, which its next stop vote will say. */
bool elastic_wants_to_stop(const struct elastic *engine);

/* While this holds, the worker keeps such a request to itself. */
void elastic_defer_stop(struct elastic *engine, bool is_deferred);

/* Checkpoints */

/* All workers call it at the same boundary. It copies the shards and `state`, takes rank 0's `files`, and
 * stores them in the background. With STATE_IN_BLOCKS, it also stores what the client's `save` gives on rank
 * 0, as CHECKPOINT_CLIENT_STATE. */
enum status elastic_checkpoint(struct elastic *engine, const TrainerState *state, struct state_files *files,
                               struct error *err);
void elastic_await_checkpoint(struct elastic *engine);

/* The step of the job's newest when this generation began, or -1. One that a failure cut short is not there.
 */
int64_t elastic_newest_checkpoint(const struct elastic *engine);

/* Where this worker stands. What these return lasts until the next regroup. */

/* The group in which to make attempts. */
const struct process_group *elastic_group(const struct elastic *engine);

/* NULL before the first elastic_join. Its group is the one that it was made for. */
const struct replica *elastic_replica(const struct elastic *engine);

/* By rank in that replica's group: the worker's rank in elastic_group, or SIZE_MAX if it has been lost. The
 * caller frees it. */
size_t *elastic_live_ranks(const struct elastic *engine);

/* Whether the survivors are on their way to the boundary of a reshard, with the replicas that they had.
 * Meanwhile the client takes no checkpoint, and if it gathers without a vote its parameters may be stale. */
bool elastic_is_recovering(const struct elastic *engine);

/* Whether it is in a generation, so that the scheduler keeps what it publishes. */
bool elastic_is_member(const struct elastic *engine);
bool elastic_is_leaver(const struct elastic *engine);
