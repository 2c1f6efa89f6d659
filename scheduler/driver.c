#include "scheduler/driver.h"

#include "base/clock.h"
#include "base/memory.h"
#include "rpc/proto/message.h"
#include "scheduler/core/placement.h"

#include <stdlib.h>
#include <string.h>

enum { HEARTBEATS_PER_TIMEOUT = 5 };

static void order_node(struct scheduler *scheduler, const struct effect *effect)
{
    ActorId actor = ACTOR_ID__INIT;
    actor.job = effect->job;
    actor.worker = effect->worker;

    SpawnOrder spawn = SPAWN_ORDER__INIT;
    StopOrder stop = STOP_ORDER__INIT;
    NodeOrder order = NODE_ORDER__INIT;
    if (effect->kind == EFFECT_SPAWN) {
        spawn.actor = &actor;
        spawn.class_name = "executor";
        spawn.gpus = scheduler->core.jobs[effect->job].workers[effect->worker].gpus;
        spawn.heartbeat_ms = scheduler->core.jobs[effect->job].demand.timeout_ms / HEARTBEATS_PER_TIMEOUT;
        order.kind_case = NODE_ORDER__KIND_SPAWN;
        order.spawn = &spawn;
    } else {
        stop.actor = &actor;
        stop.grace_ms = effect->grace_ms;
        order.kind_case = NODE_ORDER__KIND_STOP;
        order.stop = &stop;
    }
    stream_send(scheduler->nodes[effect->node].stream, &order);
}

static char *choose_backend(const struct scheduler *scheduler, uint32_t job)
{
    const struct core_job *placed = &scheduler->core.jobs[job];
    if (strcmp(scheduler->jobs[job].spec->backend, "auto") != 0)
        return scheduler->jobs[job].spec->backend;
    if (strcmp(scheduler->jobs[job].spec->device, "cuda") == 0)
        return "nccl";
    return placement_neighbours(placed, 0) == placed->demand.workers ? "shm" : "gloo";
}

static void pack_seat(const struct scheduler *scheduler, const struct effect *effect, struct text *out)
{
    const struct core_job *job = &scheduler->core.jobs[effect->job];
    Seat seat = SEAT__INIT;
    seat.generation = job->generation;
    seat.rank = (int32_t)effect->worker;
    seat.world_size = (int32_t)job->demand.workers;
    seat.node_threads = (int32_t)(placement_neighbours(job, effect->worker) * job->demand.cpus);
    seat.backend = choose_backend(scheduler, effect->job);
    seat.host = scheduler->nodes[effect->node].host;
    message_pack(&seat, out);
}

static void pack_roster(const struct job *job, struct text *out)
{
    Roster roster = ROSTER__INIT;
    for (int64_t rank = 0; rank < job->spec->workers; rank++)
        *APPEND(roster.addresses, roster.n_addresses) = job->workers[rank].endpoint->address;
    message_pack(&roster, out);
    free(roster.addresses);
}

static void call_worker(struct scheduler *scheduler, const struct effect *effect)
{
    static char *const methods[] = {
        [CALL_PREPARE] = "prepare", [CALL_LISTEN] = "listen", [CALL_TRAIN] = "train"};
    const struct job *job = &scheduler->jobs[effect->job];
    struct stream *stream = job->workers[effect->worker].stream;
    if (!stream) /* its node will report its exit, or its silence will tell */
        return;

    struct text argument = {0};
    if (effect->call == CALL_PREPARE)
        message_pack(job->spec, &argument);
    else if (effect->call == CALL_LISTEN)
        pack_seat(scheduler, effect, &argument);
    else
        pack_roster(job, &argument);

    ActorCall call = ACTOR_CALL__INIT;
    call.method = methods[effect->call];
    call.argument = message_bytes(&argument);
    stream_send(stream, &call);
    text_free(&argument);
}

static void add_record(struct scheduler *scheduler, uint32_t job, Record *record)
{
    struct error err;
    record->time = clock_unix_microseconds();
    scheduler_wrote(scheduler, job, results_add_records(scheduler->jobs[job].results, &record, 1, &err),
                    &err);
}

static void record_membership(struct scheduler *scheduler, uint32_t id)
{
    const struct core_job *placed = &scheduler->core.jobs[id];
    MembershipRecord membership = MEMBERSHIP_RECORD__INIT;
    membership.generation = (int64_t)placed->generation;
    membership.reason = "start";
    membership.backend = choose_backend(scheduler, id);

    WorkerRecord *members = memory_new(placed->demand.workers, sizeof *members);
    for (uint32_t rank = 0; rank < placed->demand.workers; rank++) {
        const struct worker *worker = &scheduler->jobs[id].workers[rank];
        WorkerRecord *member = *APPEND(membership.workers, membership.n_workers) = &members[rank];
        worker_record__init(member);
        member->rank = rank;
        member->pid = worker->pid;
        member->node = scheduler->core.nodes[placed->workers[rank].node].name;
        member->device = worker->endpoint->device;
        member->optimizer_bytes = (int64_t)worker->endpoint->optimizer_bytes;
    }

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_MEMBERSHIP;
    record.membership = &membership;
    add_record(scheduler, id, &record);
    free(membership.workers);
    free(members);
}

static void record_end(struct scheduler *scheduler, uint32_t id)
{
    const struct core_job *job = &scheduler->core.jobs[id];
    EndRecord end = END_RECORD__INIT;
    end.state = (char *)job_state_name(job->state);
    if (job->error) {
        end.cause_case = END_RECORD__CAUSE_ERROR;
        end.error = job->error;
    }

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_END;
    record.end = &end;
    add_record(scheduler, id, &record);
}

static void carry_out(struct scheduler *scheduler, const struct effect *effect)
{
    switch (effect->kind) {
    case EFFECT_SPAWN:
    case EFFECT_STOP:
        order_node(scheduler, effect);
        break;
    case EFFECT_CALL:
        call_worker(scheduler, effect);
        break;
    case EFFECT_FORMED:
        record_membership(scheduler, effect->job);
        break;
    case EFFECT_ENDED:
        record_end(scheduler, effect->job);
        break;
    case EFFECT_DROP_NODE:
        stream_finish(scheduler->nodes[effect->node].stream, STATUS_FAILED,
                      "this node was silent for too long");
        break;
    }
}

void scheduler_decide(struct scheduler *scheduler, struct event event)
{
    event.now = scheduler->now;
    struct effects effects = core_step(&scheduler->core, &event);
    for (size_t i = 0; i < effects.count; i++)
        carry_out(scheduler, &effects.items[i]);
    free(effects.items);
}

void scheduler_wrote(struct scheduler *scheduler, uint32_t job, enum status status, const struct error *err)
{
    if (status != STATUS_OK)
        scheduler_decide(scheduler, (struct event){EVENT_JOB_FAULTED, .job = job, .text = err->message});
    followers_feed(scheduler, job);
}

struct worker *scheduler_find_worker(struct scheduler *scheduler, const ActorId *id)
{
    if (!id || id->job >= scheduler->job_count)
        return NULL;

    const struct core_job *job = &scheduler->core.jobs[id->job];
    bool runs = job->state == JOB_RUNNING && id->worker < job->demand.workers;
    return runs ? &scheduler->jobs[id->job].workers[id->worker] : NULL;
}
