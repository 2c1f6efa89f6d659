#include "worker/elastic/regroup.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "worker/elastic/fingerprint.h"
#include "worker/elastic/recovery.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* Forming a generation */

void regroup_end_generation(struct elastic *engine, enum status status, const struct error *err)
{
    struct profile *profile = engine->settings.profile;
    if (!engine->rendezvous.is_training)
        return;

    if (status == STATUS_BROKEN)
        rendezvous_break(&engine->rendezvous);
    profile_enter(profile, PHASE_CHECKPOINT); /* it is out of any collective, however long this takes */
    writer_wait(&engine->writer);
    profile_enter(profile, PHASE_BETWEEN);
    trace_flush(&profile->trace);
    rendezvous_leave(&engine->rendezvous, status, NULL, err);
}

/* The caller calls message_free. */
static Endpoint *describe_state(const struct elastic *engine)
{
    const struct call_count *calls = engine->client->calls;
    Endpoint *state = message_create(&endpoint__descriptor);
    state->progress = message_copy(&engine->votes.progress);
    state->progress->calls_done = calls ? calls->done : 0;
    state->progress->was_cut_short = calls && calls->was_cut_short;
    state->fingerprint = fingerprint_digest(engine->client->fingerprint);
    replicas_describe(&engine->replicas, state);
    return state;
}

/* NULL unless it is a call to that method, with such an argument. */
static void *argument_of(const struct actor_call *call, const char *method,
                         const ProtobufCMessageDescriptor *descriptor)
{
    return strcmp(call->method, method) == 0
               ? message_unpack(descriptor, (ProtobufCBinaryData){call->size, (uint8_t *)call->argument})
               : NULL;
}

/* Takes the assignment. The next generation may roll back, so the scheduler first gets all our checkpoints.
 */
static void answer_listen(struct elastic *engine, RankAssignment *assignment, const Endpoint *state)
{
    FAULT_POINT("listen");
    writer_await_outbox(&engine->writer);

    struct error err;
    struct text packed = {0};
    Endpoint *endpoint = message_copy(state);
    interim_listen(&engine->interim, assignment, endpoint);
    enum status status =
        rendezvous_listen(&engine->rendezvous, assignment, generation_of_workers(assignment->generation),
                          engine->client->sharding, endpoint, &err);
    message_pack(endpoint, &packed);
    actor_reply(engine->rendezvous.actor, status, status == STATUS_OK ? &packed : NULL, &err);
    text_free(&packed);
    message_free(endpoint);
}

/* Returns whether a generation has begun. */
static bool answer_call(struct elastic *engine, const struct actor_call *call, const Endpoint *state)
{
    struct rendezvous *rendezvous = &engine->rendezvous;
    RankAssignment *assignment = argument_of(call, "listen", &rank_assignment__descriptor);
    if (assignment) {
        answer_listen(engine, assignment, state);
        return false;
    }

    Members *members = argument_of(call, "train", &members__descriptor);
    if (members && rendezvous->assignment && !rendezvous_is_interim(rendezvous)) {
        rendezvous_begin(rendezvous, members);
        interim_follow(&engine->interim, call->id);
        return true;
    }
    actor_reply(rendezvous->actor, STATUS_BROKEN, NULL,
                &(struct error){"it is not listening for that generation"});
    message_free(members);
    return false;
}

/* If the actor is stopped first, it returns STATUS_INTERRUPTED. */
static enum status await_generation(struct elastic *engine)
{
    Endpoint *state = describe_state(engine);
    bool has_begun = false;
    for (struct actor_call call; !has_begun;) {
        has_begun = interim_await(&engine->interim, engine->client->sharding, state);
        if (!has_begun && !actor_next_call(engine->rendezvous.actor, &call))
            break;
        has_begun = has_begun || answer_call(engine, &call, state);
    }
    message_free(state);
    return has_begun ? STATUS_OK : STATUS_INTERRUPTED;
}

/* For the new replica, and for NCCL's buffers, which no framework's allocator makes room for. */
static void free_caches(const struct elastic *engine)
{
    struct device *device = engine->settings.device;
    if (engine->client->free_activations)
        engine->client->free_activations(engine->client->context);
    if (!device->ops->is_host)
        device->ops->trim(device);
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
    free_caches(engine);
    return rendezvous_connect(rendezvous, err);
}

static void take_tally(struct elastic *engine)
{
    const struct text *tally = &engine->votes.tally;
    assert(tally->length == engine->ballot->count * sizeof(double));
    if (tally->length > 0)
        memcpy(engine->ballot->values, tally->data, tally->length);
    engine->has_passed = true;
    votes_leave_boundary(&engine->votes);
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
static enum status form_generation(struct elastic *engine, struct error *err)
{
    const struct rendezvous *rendezvous = &engine->rendezvous;
    regroup_end_generation(engine, STATUS_BROKEN, err);
    enum status status = await_generation(engine);
    if (status == STATUS_OK)
        status = begin_generation(engine, err);
    if (status != STATUS_OK)
        return status;

    struct recovery_plan *plan = &engine->plan;
    recovery_plan_free(plan);
    recovery_plan_make(plan, rendezvous->members, &rendezvous->partition, rendezvous->everyone.rank);
    if (plan->restores && rendezvous_is_interim(rendezvous)) {
        interim_give_up(&engine->interim);
        return error_set(err, STATUS_BROKEN, "only the scheduler can roll the job back");
    }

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
        if (!partition_holds_tensor(partition, replica->group.rank, i))
            client->blocks.drop(client->context, i);
}

static void announce(struct elastic *engine)
{
    GroupReady *ready = message_create(&group_ready__descriptor);
    ready->generation = generation_of_scheduler(engine->replicas.active->group.generation);
    ready->fingerprint = fingerprint_digest(engine->client->fingerprint);
    ready->is_restored = engine->replicas.active->is_restored;
    engine->client->describe(engine->client->context, ready);

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_GROUP_READY;
    report.group_ready = ready;
    if (!rendezvous_is_interim(&engine->rendezvous))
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
                       &(struct ballot){.operation = "the vote that ends a regroup"}, err);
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
    return replica_allocate_gradients(engine->replicas.active, err);
}

/* A survivor that is not at the plan's boundary yet does nothing here, and goes on. */
static enum status follow_plan(struct elastic *engine, struct error *err)
{
    const struct recovery_plan *plan = &engine->plan;
    const Progress *progress = &engine->votes.progress;
    if (!engine->is_recovering)
        return STATUS_OK;
    if (plan->restores && engine->client->cannot_reset && progress->place != PROGRESS__PLACE__BEFORE_BOUNDARY)
        return STATUS_REJOIN;
    if (plan->restores || !plan->members[engine->rendezvous.everyone.rank].is_survivor)
        return engine->is_joining ? move_state(engine, err) : STATUS_REJOIN;

    bool has_arrived =
        progress->place == PROGRESS__PLACE__AT_BOUNDARY && progress->boundary >= plan->boundary;
    return has_arrived ? move_state(engine, err) : STATUS_OK;
}

enum status regroup_advance(struct elastic *engine, enum status status, struct error *err)
{
    do {
        if (status == STATUS_BROKEN)
            status = form_generation(engine, err);
        if (status == STATUS_OK)
            status = follow_plan(engine, err);
    } while (status == STATUS_BROKEN);

    if (engine->settings.profile->phase == PHASE_REGROUP)
        profile_enter(engine->settings.profile, PHASE_BETWEEN);
    return status;
}
