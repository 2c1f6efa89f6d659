/* What nodes and actors are told. An order to one whose line is down is dropped, and given again when it is
 * back. */
#include "base/file.h"
#include "base/numbers.h"
#include "rpc/job/job.h"
#include "rpc/proto/actor.pb-c.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>
#include <string.h>

enum { HEARTBEATS_PER_TIMEOUT = 5 };

static void order_node(struct scheduler *scheduler, uint32_t node, const NodeOrder *order)
{
    if (scheduler->nodes[node].link)
        stream_send(scheduler->nodes[node].link->stream, order);
}

/* torchrun's variables. A command's workers lie in the order of their ranks, and those of one node together.
 * Each sees the GPUs of all on its node, so that LOCAL_RANK picks its own. */
static void describe_gang(const struct scheduler *scheduler, const struct core_worker *worker,
                          SpawnOrder *spawn, struct strings *env)
{
    const struct core_job *job = worker->job;
    uint32_t local_rank = 0, neighbours = 0, group = 0, groups = 0;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        groups += i == 0 || other->node != job->workers[i - 1]->node;
        if (other->node != worker->node)
            continue;
        group = groups - 1;
        neighbours++;
        local_rank += other->rank < worker->rank;
        spawn->gpus |= other->gpus;
    }

    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {
        {"RANK", worker->rank},
        {"ROLE_RANK", worker->rank},
        {"WORLD_SIZE", job->world_size},
        {"ROLE_WORLD_SIZE", job->world_size},
        {"LOCAL_RANK", local_rank},
        {"LOCAL_WORLD_SIZE", neighbours},
        {"GROUP_RANK", group},
        {"GROUP_WORLD_SIZE", groups},
        {"TORCHELASTIC_RESTART_COUNT", job->restarts},
        {"TORCHELASTIC_MAX_RESTARTS", job->demand.max_restarts},
        {"TORCHELASTIC_RUN_ID", job->id},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        strings_add(env, string_format("%s=%lld", numbers[i].name, (long long)numbers[i].value));
    strings_add(env, string_copy("ROLE_NAME=default"));
    strings_add(env, string_copy("TORCHELASTIC_USE_AGENT_STORE=False"));
    strings_add(env, string_format("MASTER_ADDR=%s", scheduler->nodes[job->workers[0]->node].hello->host));
}

void order_spawn(struct scheduler *scheduler, const struct core_worker *worker)
{
    struct job *job = scheduler_job(scheduler, worker->job->id);
    const JobSpec *spec = job->submission->spec;
    job_log(scheduler, job, journal_of_rank(worker->rank, false),
            (ProtobufCBinaryData){0}); /* so that it exists */
    ActorId actor = ACTOR_ID__INIT;
    actor.job = job->id;
    actor.worker = worker->id;

    struct strings env = {0};
    SpawnOrder spawn = SPAWN_ORDER__INIT;
    spawn.actor = &actor;
    spawn.gpus = worker->gpus;
    spawn.cpus = spec->resources->cpus;
    spawn.rank = worker->rank;
    spawn.attempt = worker_attempt(worker);
    spawn.stop_timeout_ms = spec->recovery->stop_timeout;
    spawn.heartbeat_ms =
        (int64_t)size_min(spec->recovery->timeout, spec->recovery->stop_timeout) / HEARTBEATS_PER_TIMEOUT;
    spawn.python = job_is_python(spec) ? spec->python : NULL;
    spawn.job_env = spec->env;
    spawn.n_job_env = spec->n_env;
    if (job->submission->kind == JOB_KIND__COMMAND) {
        describe_gang(scheduler, worker, &spawn, &env);
        spawn.command = spec->command;
        spawn.n_command = spec->n_command;
        spawn.folder = scheduler->private_results ? spec->folder : spawn.folder;
        spawn.port = worker->rank > 0 ? job->port : 0;
        spawn.may_restart = spec->recovery->max_restarts > 0 || spec->workers->min < spec->workers->max;
    }
    spawn.env = env.items;
    spawn.n_env = env.count;

    NodeOrder order = NODE_ORDER__INIT;
    order.kind_case = NODE_ORDER__KIND_SPAWN;
    order.spawn = &spawn;
    order_node(scheduler, worker->node, &order);
    strings_free(&env);
}

void order_stop(struct scheduler *scheduler, uint32_t node, uint32_t job, uint32_t worker, int64_t grace_ms)
{
    ActorId actor = ACTOR_ID__INIT;
    actor.job = job;
    actor.worker = worker;
    StopOrder stop = STOP_ORDER__INIT;
    stop.actor = &actor;
    stop.grace_ms = grace_ms;
    stop.signal = scheduler_job(scheduler, job) ? scheduler_job(scheduler, job)->stop_signal : 0;

    NodeOrder order = NODE_ORDER__INIT;
    order.kind_case = NODE_ORDER__KIND_STOP;
    order.stop = &stop;
    order_node(scheduler, node, &order);
}

const struct core_worker **members_of(const struct core_job *job)
{
    const struct core_worker **members = memory_new(job->world_size + job->leavers, sizeof *members);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && job->workers[i]->rank < job->world_size + job->leavers)
            members[job->workers[i]->rank] = job->workers[i];
    return members;
}

/* For a group of the first `ranks` members. One with leavers goes through the host, as a GPU serves one NCCL
 * group. */
const char *choose_backend(const struct scheduler *scheduler, const struct core_job *job, uint32_t ranks)
{
    const JobSpec *spec = scheduler_job(scheduler, job->id)->submission->spec;
    const struct core_worker *previous = NULL;
    bool is_spread = false, has_mig = false;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (worker->is_member && worker->rank < ranks) {
            is_spread |= previous && previous->node != worker->node;
            has_mig |= scheduler->nodes[worker->node].hello->has_mig;
            previous = worker;
        }
    }

    bool suits_nccl = strcmp(spec->backend, "auto") == 0 && strcmp(spec->device, "cuda") == 0 && !has_mig;
    if (ranks == job->world_size && (suits_nccl || strcmp(spec->backend, "nccl") == 0))
        return "nccl";
    return is_spread || strcmp(spec->backend, "gloo") == 0 ? "gloo" : "shm";
}

static void pack_rank_assignment(const struct scheduler *scheduler, const struct core_worker *worker,
                                 struct text *out)
{
    const struct core_job *job = worker->job;
    const struct core_worker **members = members_of(job);
    RankAssignment seat = RANK_ASSIGNMENT__INIT;
    seat.generation = job->generation;
    seat.rank = worker->rank;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        *APPEND(seat.nodes, seat.n_nodes) = members[rank] ? members[rank]->node : 0;
        seat.node_threads += seat.nodes[rank] == worker->node ? (int32_t)job->demand.cpus : 0;
    }
    seat.backend = (char *)choose_backend(scheduler, job, job->world_size);
    seat.host = scheduler->nodes[worker->node].hello->host;
    seat.leavers = job->leavers;
    seat.handover_backend = (char *)choose_backend(scheduler, job, job->world_size + job->leavers);

    message_pack(&seat, out);
    free(seat.nodes);
    free(members);
}

static void pack_members(struct scheduler *scheduler, const struct core_job *placed, struct text *out)
{
    struct job *job = scheduler_job(scheduler, placed->id);
    const struct core_worker **members = members_of(placed);
    Endpoint absent = ENDPOINT__INIT;
    Members roster = MEMBERS__INIT;
    for (uint32_t rank = 0; rank < placed->world_size + placed->leavers; rank++) {
        Endpoint *endpoint =
            members[rank] ? scheduler_worker(scheduler, job->id, members[rank]->id)->endpoint : NULL;
        *APPEND(roster.endpoints, roster.n_endpoints) = endpoint ? endpoint : &absent;
    }

    char *folder = checkpoints_folder(job);
    if (scheduler->private_results || *job->submission->spec->checkpoint->dir)
        roster.folder = folder;
    struct phrase claim = checkpoints_claim_of(job->submission);
    roster.claim = claim.string;
    roster.data = job->data ? job->data : roster.data;
    roster.checkpoints = output_list_checkpoints(folder, &roster.n_checkpoints);
    message_pack(&roster, out);
    membership_prepare(scheduler, job);
    free(roster.checkpoints);
    free(folder);
    free(roster.endpoints);
    free(members);
}

static void pack_actor_init(struct scheduler *scheduler, const struct core_worker *worker, struct text *out)
{
    ActorInit init = ACTOR_INIT__INIT;
    init.plugin = scheduler_job(scheduler, worker->job->id)->submission->spec->model;
    init.host = scheduler->nodes[worker->node].hello->host;
    init.certificate = scheduler->identity.actors.certificate;
    init.key = scheduler->identity.actors.key;
    message_pack(&init, out);
}

static void order_actor(struct scheduler *scheduler, const struct core_worker *worker,
                        const ActorOrder *order)
{
    const struct link *link = scheduler_worker(scheduler, worker->job->id, worker->id)->link;
    if (link)
        stream_send(link->stream, order);
}

void order_call(struct scheduler *scheduler, const struct core_worker *worker, enum call which)
{
    static char *const methods[] = {
        [CALL_PREPARE] = "prepare", [CALL_LISTEN] = "listen", [CALL_TRAIN] = "train"};
    const struct core_job *job = worker->job;
    struct text argument = {0};
    if (job->demand.kind == KIND_ACTOR)
        pack_actor_init(scheduler, worker, &argument);
    else if (which == CALL_PREPARE)
        message_pack(scheduler_job(scheduler, job->id)->submission->spec, &argument);
    else if (which == CALL_LISTEN)
        pack_rank_assignment(scheduler, worker, &argument);
    else
        pack_members(scheduler, job, &argument);

    ActorCall call = ACTOR_CALL__INIT;
    call.id = (which == CALL_PREPARE ? 0 : job->generation * CALLS_PER_GENERATION) + which;
    call.method = job->demand.kind == KIND_ACTOR ? call.method : methods[which];
    call.argument = message_bytes(&argument);
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_CALL;
    order.call = &call;
    order_actor(scheduler, worker, &order);
    text_free(&argument);
}

void order_stop_request(struct scheduler *scheduler, const struct core_worker *worker)
{
    struct text note = {0};
    StopRequest stop_request = STOP_REQUEST__INIT;
    stop_request.paused = worker->job->paused;
    stop_request.aborted = worker->job->aborted;
    message_pack(&stop_request, &note);

    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_INTERRUPT;
    order.interrupt = message_bytes(&note);
    order_actor(scheduler, worker, &order);
    text_free(&note);
}
