#include "worker/elastic/engine.h"

#include "rpc/proto/message.h"
#include "worker/elastic/regroup.h"
#include "worker/elastic/snapshot.h"
#include "worker/elastic/watchdog.h"
#include "worker/zero/exchange.h"

#include <assert.h>
#include <stdlib.h>

/* Operations */

enum status elastic_recover(struct elastic *engine, enum status status, struct error *err)
{
    if (status != STATUS_BROKEN)
        return status;
    status = regroup_advance(engine, status, err);
    return status == STATUS_OK ? STATUS_RETRY : status;
}

enum status elastic_vote(struct elastic *engine, enum status attempt, const struct ballot *ballot,
                         struct error *err)
{
    if (attempt != STATUS_OK)
        return elastic_recover(engine, attempt, err);
    if (ballot->stops)
        *ballot->stops = (struct stop_votes){engine->rendezvous.should_pause, elastic_wants_to_stop(engine)};

    enum status status =
        vote_cast(&engine->votes, elastic_group(engine), engine->rendezvous.device, ballot, err);
    if (status == STATUS_OK) {
        engine->stops = ballot->stops ? *ballot->stops : engine->stops;
        votes_leave_boundary(&engine->votes);
        return STATUS_OK;
    }

    engine->ballot = ballot;
    engine->has_passed = false;
    status = elastic_recover(engine, status, err);
    engine->ballot = NULL;
    return status == STATUS_RETRY && engine->has_passed ? STATUS_OK : status;
}

void elastic_void_state(struct elastic *engine)
{
    replicas_invalidate(&engine->replicas);
}

/* By rank in the active replica: the worker's rank among the survivors, or SIZE_MAX. The caller frees it. */
static size_t *list_survivors_ranks(const struct recovery_plan *plan)
{
    size_t *ranks = memory_new(plan->old.world_size, sizeof *ranks);
    for (size_t old = 0; old < plan->old.world_size; old++) {
        ranks[old] = plan->ranks[old] == SIZE_MAX ? SIZE_MAX : 0;
        for (size_t rank = 0; plan->ranks[old] != SIZE_MAX && rank < plan->ranks[old]; rank++)
            ranks[old] += plan->members[rank].is_survivor;
    }
    return ranks;
}

enum status elastic_gather(struct elastic *engine, struct error *err)
{
    const struct replica *replica = engine->replicas.active;
    if (!engine->is_recovering) {
        if (!engine->client->sharding->update_rounds)
            parameters_take_own_weights(&replica->store);
        return parameters_gather(&replica->store, &replica->group, err);
    }
    if (!engine->plan.has_operations_first) /* the others wait at the boundary */
        return STATUS_OK;

    size_t *ranks = list_survivors_ranks(&engine->plan);
    enum status status = parameters_gather_among(&replica->store, &engine->rendezvous.survivors, ranks, err);
    free(ranks);
    return status;
}

/* Boundaries */

enum status elastic_boundary(struct elastic *engine, uint64_t number, struct error *err)
{
    engine->votes.progress.place = PROGRESS__PLACE__AT_BOUNDARY;
    engine->votes.progress.boundary = number;

    /* A collective remembers its failure, so this notices a gather that had no vote, and any abort. */
    enum status status =
        engine->is_recovering ? STATUS_OK : collective_status(engine->replicas.active->group.collective, err);
    return regroup_advance(engine, status, err);
}

void elastic_keep_boundary(struct elastic *engine)
{
    engine->votes.progress.place = engine->votes.place_before;
}

enum status elastic_unfreeze(struct elastic *engine, struct error *err)
{
    return replica_reallocate(engine->replicas.active, err);
}

/* One worker's interrupt stops all of them. Those whose actors are not stopping are then given a new group.
 */
enum status elastic_yield(struct elastic *engine, struct error *err)
{
    if (!elastic_is_yielding(engine))
        return STATUS_OK;

    error_format(err, engine->stops.interrupts > 0 ? "the job was interrupted" : "the workers paused");
    regroup_end_generation(engine, STATUS_INTERRUPTED, err);
    return elastic_recover(engine, STATUS_BROKEN, err);
}

bool elastic_is_yielding(const struct elastic *engine)
{
    return engine->stops.interrupts > 0 || engine->stops.pauses > 0;
}

bool elastic_is_interrupted(const struct elastic *engine)
{
    return engine->stops.interrupts > 0;
}

bool elastic_wants_to_stop(const struct elastic *engine)
{
    return engine->rendezvous.should_stop && !engine->defers_stop;
}

void elastic_defer_stop(struct elastic *engine, bool is_deferred)
{
    engine->defers_stop = is_deferred;
}

/* Checkpoints */

enum status elastic_checkpoint(struct elastic *engine, const TrainerState *state, struct state_files *files,
                               struct error *err)
{
    const struct replica *replica = engine->replicas.active;
    struct writer *writer = &engine->writer;
    assert(!engine->is_recovering);
    writer_clear(writer);
    if (replica->group.rank == 0) {
        message_pack(state, &writer->state);
        state_files_move(&writer->files, files);
    }

    CheckpointFormat format = engine->client->sharding->kind == STATE_IN_BLOCKS
                                  ? CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_BLOCKS
                                  : CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_ARRAYS;
    enum status status = snapshot_take(&replica->store, engine->client, &writer->shard, &writer->files, err);
    if (status == STATUS_OK)
        writer_start(writer, format, state->step, &replica->group);
    return status;
}

void elastic_await_checkpoint(struct elastic *engine)
{
    writer_wait(&engine->writer);
}

int64_t elastic_newest_checkpoint(const struct elastic *engine)
{
    const Members *members = engine->rendezvous.members;
    return members->n_checkpoints > 0 ? members->checkpoints[0] : -1;
}

/* Where this worker stands */

const struct process_group *elastic_group(const struct elastic *engine)
{
    bool is_among_survivors = engine->is_recovering && engine->plan.has_operations_first &&
                              engine->votes.progress.place == PROGRESS__PLACE__PAST_BOUNDARY;
    return is_among_survivors ? &engine->rendezvous.survivors : &engine->replicas.active->group;
}

const struct replica *elastic_replica(const struct elastic *engine)
{
    return engine->replicas.active;
}

size_t *elastic_live_ranks(const struct elastic *engine)
{
    if (engine->is_recovering)
        return list_survivors_ranks(&engine->plan);

    size_t count = engine->replicas.active->group.world_size, *ranks = memory_new(count, sizeof *ranks);
    for (size_t rank = 0; rank < count; rank++)
        ranks[rank] = rank;
    return ranks;
}

bool elastic_is_recovering(const struct elastic *engine)
{
    return engine->is_recovering;
}

bool elastic_is_member(const struct elastic *engine)
{
    return engine->rendezvous.is_training;
}

bool elastic_is_leaver(const struct elastic *engine)
{
    return engine->rendezvous.assignment && rendezvous_is_leaver(&engine->rendezvous);
}

/* The beginning and the end */

static void take_interrupt(void *context, const void *note, size_t size)
{
    struct elastic *engine = context;
    rendezvous_interrupt(&engine->rendezvous, note, size);
}

static void fill_heartbeat(void *context, ActorReport *heartbeat, bool is_cut_off)
{
    struct elastic *engine = context;
    heartbeat->progress += engine->writer.written;
    interim_watch(&engine->interim, is_cut_off);
    watchdog_check(&engine->rendezvous, engine->settings.profile, engine->settings.timeout_ms, heartbeat);
    if (engine->is_done && heartbeat->activity == ACTIVITY__ACTIVITY_WAITING)
        heartbeat->activity = ACTIVITY__ACTIVITY_DONE;
}

struct elastic_settings elastic_settings_of(const JobSpec *job, struct actor *actor, struct device *device,
                                            struct profile *profile)
{
    return (struct elastic_settings){
        actor,
        device,
        profile,
        .timeout_ms = job->recovery->timeout,
        .min_workers = (size_t)job->workers->min,
        .kept_checkpoints = (size_t)job->checkpoint->keep,
        .is_traced = job->trainer->trace,
    };
}

struct elastic *elastic_create(const struct elastic_settings *settings, const struct elastic_client *client)
{
    struct elastic *engine = memory_new(1, sizeof *engine);
    engine->settings = *settings;
    engine->client = client;
    engine->writer.actor = settings->actor;
    engine->writer.keep = settings->kept_checkpoints;
    progress__init(&engine->votes.progress);
    rendezvous_open(&engine->rendezvous, settings->actor, settings->device, settings->timeout_ms);
    interim_open(&engine->interim, &engine->rendezvous, settings->min_workers);
    actor_set_handlers(settings->actor, (struct actor_handlers){engine, take_interrupt, fill_heartbeat});
    return engine;
}

enum status elastic_join(struct elastic *engine, struct error *err)
{
    /* After STATUS_REJOIN it is in a generation already. */
    enum status status =
        engine->is_recovering ? STATUS_OK : error_set(err, STATUS_BROKEN, "it has not joined a group");
    engine->is_joining = true;
    status = regroup_advance(engine, status, err);
    engine->is_joining = false;
    return status;
}

void elastic_note_done(struct elastic *engine)
{
    engine->is_done = true;
}

/* It may live on until the scheduler has heard why, and its peers must not wait for that. */
static void withdraw_if_failed(struct elastic *engine, enum status status)
{
    if (status != STATUS_OK && status != STATUS_INTERRUPTED)
        interim_withdraw(&engine->interim);
}

void elastic_finish(struct elastic *engine, enum status status, const struct error *err)
{
    assert(status != STATUS_OK || !engine->is_recovering);
    withdraw_if_failed(engine, status);
    regroup_end_generation(engine, status, err);

    /* A call that was on its way gets no reply, so that this one stays the latest that the scheduler has. */
    for (struct actor_call call; actor_next_call(engine->rendezvous.actor, &call);)
        continue;
    rendezvous_break(&engine->rendezvous);
    if (engine->replicas.active)
        collective_retire(engine->replicas.active->group.collective);
}

void elastic_leave(struct elastic *engine, enum status status, const struct text *result,
                   const struct error *err)
{
    withdraw_if_failed(engine, status);
    writer_wait(&engine->writer);
    trace_flush(&engine->settings.profile->trace);
    rendezvous_leave(&engine->rendezvous, status, result, err);
}

void elastic_destroy(struct elastic *engine)
{
    if (!engine)
        return;

    actor_set_handlers(engine->rendezvous.actor, (struct actor_handlers){0});
    writer_free(&engine->writer);
    interim_close(&engine->interim);
    rendezvous_close(&engine->rendezvous);
    replicas_free(&engine->replicas);
    recovery_plan_free(&engine->plan);
    text_free(&engine->votes.tally);
    free(engine);
}
