#include "worker/elastic/engine.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/writer.h"
#include "worker/elastic/recovery.h"
#include "worker/elastic/snapshot.h"
#include "worker/elastic/watchdog.h"
#include "worker/zero/exchange.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

struct elastic {
    struct elastic_settings settings;
    const struct elastic_client *client;
    struct rendezvous rendezvous;
    struct replicas replicas;
    struct writer writer;

    struct votes votes;
    Progress__Place place_before_vote;
    struct stop_votes stops; /* as the latest tally had them */

    /* The vote under way is the client's, if `ballot` is set, or else one that ends a recovery. */
    const struct ballot *ballot;
    bool has_passed; /* the client's, by another's tally */

    struct recovery_plan plan;
    bool is_recovering; /* the plan is yet to be carried out */
    bool is_joining;    /* the client is in elastic_join, and so can take any state */
};

/* What follows a vote */

static void pass_client_vote(struct elastic *engine)
{
    Progress *progress = &engine->votes.progress;
    engine->place_before_vote = progress->place;
    if (progress->place == PROGRESS__PLACE__AT_BOUNDARY)
        progress->place = PROGRESS__PLACE__PAST_BOUNDARY;
}

static void take_tally(struct elastic *engine)
{
    const struct text *tally = &engine->votes.tally;
    assert(tally->length == engine->ballot->count * sizeof(double));
    if (tally->length > 0)
        memcpy(engine->ballot->values, tally->data, tally->length);
    engine->has_passed = true;
    pass_client_vote(engine);
}

/* From one generation to the next */

static void end_generation(struct elastic *engine, enum status status, const struct error *err)
{
    struct profile *profile = engine->settings.profile;
    if (!engine->rendezvous.is_training)
        return;

    if (status == STATUS_BROKEN && engine->stops.pauses == 0)
        rendezvous_break(&engine->rendezvous);
    profile_enter(profile, PHASE_CHECKPOINT); /* it is out of any collective, however long this takes */
    writer_wait(&engine->writer);
    profile_enter(profile, PHASE_BETWEEN);
    trace_flush(&profile->trace);
    rendezvous_leave(&engine->rendezvous, status, err);
}

static enum status await_generation(struct elastic *engine, struct error *err)
{
    const struct call_count *calls = engine->client->calls;
    Endpoint *state = message_create(&endpoint__descriptor);
    state->progress = message_copy(&engine->votes.progress);
    state->progress->calls_done = calls ? calls->done : 0;
    state->progress->was_cut_short = calls && calls->was_cut_short;
    replicas_describe(&engine->replicas, state);

    enum status status = rendezvous_await(&engine->rendezvous, engine->client->sharding, state, err);
    message_free(state);
    return status;
}

static enum status begin_generation(struct elastic *engine, struct error *err)
{
    struct rendezvous *rendezvous = &engine->rendezvous;
    struct profile *profile = engine->settings.profile;
    if (engine->settings.is_traced && !rendezvous_is_leaver(rendezvous)) /* a leaver keeps its rank's name */
        trace_begin(&profile->trace, rendezvous->actor, rendezvous->stayers.rank);
    profile_begin_generation(profile);
    engine->stops = (struct stop_votes){0};
    engine->writer.members = rendezvous->members;

    /* All have listened, so nobody is still in an old group, even after a pause. */
    for (size_t i = 0; i < engine->replicas.count; i++)
        collective_retire(engine->replicas.items[i]->group.collective);
    return rendezvous_connect(rendezvous, err);
}

static enum status group_survivors(struct elastic *engine, struct error *err)
{
    size_t count = engine->rendezvous.everyone.world_size;
    bool *is_survivor = memory_new(count, sizeof *is_survivor);
    for (size_t rank = 0; rank < count; rank++)
        is_survivor[rank] = engine->plan.members[rank].is_survivor;
    enum status status = rendezvous_split(&engine->rendezvous, is_survivor, err);
    free(is_survivor);
    return status;
}

/* Forms the next generation, makes its plan, and has the survivors agree on which vote passed last. It moves
 * no state. On entry `err` says why the present generation ends. */
static enum status regroup(struct elastic *engine, struct error *err)
{
    const struct rendezvous *rendezvous = &engine->rendezvous;
    end_generation(engine, STATUS_BROKEN, err);
    enum status status = await_generation(engine, err);
    if (status == STATUS_OK)
        status = begin_generation(engine, err);
    if (status != STATUS_OK)
        return status;

    struct recovery_plan *plan = &engine->plan;
    recovery_plan_free(plan);
    recovery_plan_make(plan, rendezvous->members, &rendezvous->partition, rendezvous->everyone.rank);
    engine->is_recovering = true;
    status = vote_settle(&engine->votes, &rendezvous->everyone, plan, err);
    FAULT_POINT("regroup-tally");
    if (status != STATUS_OK)
        return status;

    /* One who passes a recovery's vote in this way keeps its old replicas, which this plan may need. */
    if (engine->ballot && !plan->restores && plan->members[rendezvous->everyone.rank].takes_tally)
        take_tally(engine);
    engine->ballot = NULL;
    return plan->has_operations_first ? group_survivors(engine, err) : STATUS_OK;
}

/* Carrying out the plan */

static void drop_unheld_blocks(const struct elastic *engine)
{
    const struct elastic_client *client = engine->client;
    const struct replica *replica = engine->replicas.active;
    const struct partition *partition = &replica->partition;
    for (size_t i = 0; partition->owners && i < client->sharding->tensors.count; i++)
        if (!partition_holds(partition, replica->group.rank,
                             partition_own_shard(partition, partition->owners[i])))
            client->blocks.drop(client->context, i);
}

static void announce(struct elastic *engine)
{
    GroupReady *ready = message_create(&group_ready__descriptor);
    ready->generation = engine->replicas.active->group.generation;
    ready->is_restored = engine->replicas.active->is_restored;
    engine->client->describe(engine->client->context, ready);

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_GROUP_READY;
    report.group_ready = ready;
    actor_report(engine->rendezvous.actor, &report);
    message_free(ready);
}

/* One more operation: a reshard or a restore is its attempt. */
static enum status move_state(struct elastic *engine, struct error *err)
{
    struct rendezvous *rendezvous = &engine->rendezvous;
    struct recovery recovery = {engine->client, rendezvous, &engine->replicas, &engine->votes.progress};
    if (engine->settings.profile->phase != PHASE_REGROUP)
        profile_enter(engine->settings.profile, PHASE_REGROUP);
    enum status status = engine->plan.restores ? recovery_restore(&recovery, err)
                                               : recovery_reshard(&recovery, &engine->plan, err);
    if (status != STATUS_OK)
        return status;

    FAULT_POINT("regroup-whole");
    status = vote_cast(&engine->votes, &rendezvous->everyone, rendezvous->device,
                       &(struct ballot){.operation = "the end of a regroup"}, err);
    if (status != STATUS_OK)
        return status;

    /* A leaver keeps its shards until it is stopped, in case the others have not passed this vote. */
    if (rendezvous_is_leaver(rendezvous))
        return error_set(err, STATUS_BROKEN, "it has handed its shards over");

    FAULT_POINT("regroup-commit");
    engine->is_recovering = false;
    engine->stops = (struct stop_votes){0}; /* the newcomers have not heard them */
    if (rendezvous->stayers.rank == 0)
        announce(engine);
    replicas_free_inactive(&engine->replicas);
    drop_unheld_blocks(engine);
    return STATUS_OK;
}

/* A survivor that is not at the plan's boundary yet does nothing here, and goes on. */
static enum status follow_plan(struct elastic *engine, struct error *err)
{
    const struct recovery_plan *plan = &engine->plan;
    const Progress *progress = &engine->votes.progress;
    if (!engine->is_recovering)
        return STATUS_OK;
    if (plan->restores || !plan->members[engine->rendezvous.everyone.rank].is_survivor)
        return engine->is_joining ? move_state(engine, err) : STATUS_REJOIN;

    bool has_arrived =
        progress->place == PROGRESS__PLACE__AT_BOUNDARY && progress->boundary >= plan->boundary;
    return has_arrived ? move_state(engine, err) : STATUS_OK;
}

/* Regroups if `status` is STATUS_BROKEN, and follows the plan, for as long as further failures cut that
 * short. */
static enum status advance(struct elastic *engine, enum status status, struct error *err)
{
    do {
        if (status == STATUS_BROKEN)
            status = regroup(engine, err);
        if (status == STATUS_OK)
            status = follow_plan(engine, err);
    } while (status == STATUS_BROKEN);

    if (engine->settings.profile->phase == PHASE_REGROUP)
        profile_enter(engine->settings.profile, PHASE_BETWEEN);
    return status;
}

/* Operations */

enum status elastic_recover(struct elastic *engine, enum status status, struct error *err)
{
    if (status != STATUS_BROKEN)
        return status;
    status = advance(engine, status, err);
    return status == STATUS_OK ? STATUS_RETRY : status;
}

enum status elastic_vote(struct elastic *engine, enum status attempt, const struct ballot *ballot,
                         struct error *err)
{
    if (attempt != STATUS_OK)
        return elastic_recover(engine, attempt, err);
    if (ballot->stops)
        *ballot->stops = (struct stop_votes){engine->rendezvous.should_pause, engine->rendezvous.should_stop};

    enum status status =
        vote_cast(&engine->votes, elastic_group(engine), engine->rendezvous.device, ballot, err);
    if (status == STATUS_OK) {
        engine->stops = ballot->stops ? *ballot->stops : engine->stops;
        pass_client_vote(engine);
        return STATUS_OK;
    }

    engine->ballot = ballot;
    engine->has_passed = false;
    status = elastic_recover(engine, status, err);
    engine->ballot = NULL;
    return status == STATUS_RETRY && engine->has_passed ? STATUS_OK : status;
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
    if (!engine->is_recovering)
        return parameters_gather(&replica->store, &replica->group, err);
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
    return advance(engine, status, err);
}

void elastic_keep_boundary(struct elastic *engine)
{
    engine->votes.progress.place = engine->place_before_vote;
}

enum status elastic_yield(struct elastic *engine, struct error *err)
{
    if (engine->stops.interrupts > 0)
        return error_set(err, STATUS_INTERRUPTED, "the job was interrupted");
    if (engine->stops.pauses > 0)
        return elastic_recover(engine, error_set(err, STATUS_BROKEN, "the workers paused"), err);
    return STATUS_OK;
}

bool elastic_is_interrupted(const struct elastic *engine)
{
    return engine->stops.interrupts > 0;
}

bool elastic_wants_to_stop(const struct elastic *engine)
{
    return engine->rendezvous.should_stop;
}

/* Checkpoints */

enum status elastic_checkpoint(struct elastic *engine, const TrainerState *state, struct error *err)
{
    const struct replica *replica = engine->replicas.active;
    struct writer *writer = &engine->writer;
    assert(!engine->is_recovering);
    writer_clear(writer);
    if (replica->group.rank == 0)
        message_pack(state, &writer->state);

    enum status status = snapshot_take(&replica->store, engine->client, &writer->shard, err);
    if (status == STATUS_OK)
        writer_start(writer, state->step, &replica->group);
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

static void fill_heartbeat(void *context, ActorReport *heartbeat)
{
    struct elastic *engine = context;
    heartbeat->progress += engine->writer.written;
    watchdog_check(&engine->rendezvous, engine->settings.profile, engine->settings.timeout_ms, heartbeat);
}

struct elastic *elastic_create(const struct elastic_settings *settings, const struct elastic_client *client)
{
    struct elastic *engine = memory_new(1, sizeof *engine);
    engine->settings = *settings;
    engine->client = client;
    engine->writer.actor = settings->actor;
    progress__init(&engine->votes.progress);
    rendezvous_open(&engine->rendezvous, settings->actor, settings->device);
    actor_set_handlers(settings->actor, (struct actor_handlers){engine, take_interrupt, fill_heartbeat});
    return engine;
}

enum status elastic_join(struct elastic *engine, struct error *err)
{
    /* After STATUS_REJOIN it is in a generation already. */
    enum status status =
        engine->is_recovering ? STATUS_OK : error_set(err, STATUS_BROKEN, "it has not joined a group");
    engine->is_joining = true;
    status = advance(engine, status, err);
    engine->is_joining = false;
    return status;
}

void elastic_finish(struct elastic *engine, enum status status, const struct error *err)
{
    end_generation(engine, status, err);

    /* A call that was on its way gets no reply, so that this one stays the latest that the scheduler has. */
    for (struct actor_call call; actor_next_call(engine->rendezvous.actor, &call);)
        continue;
    rendezvous_break(&engine->rendezvous);
    if (engine->replicas.active)
        collective_retire(engine->replicas.active->group.collective);
}

void elastic_destroy(struct elastic *engine)
{
    if (!engine)
        return;

    actor_set_handlers(engine->rendezvous.actor, (struct actor_handlers){0});
    writer_free(&engine->writer);
    rendezvous_close(&engine->rendezvous);
    replicas_free(&engine->replicas);
    recovery_plan_free(&engine->plan);
    text_free(&engine->votes.tally);
    free(engine);
}
