#include "scheduler/dispatch/node_orders.h"

#include "base/clock.h"
#include "base/string_list.h"
#include "rpc/job/job.h"
#include "rpc/job/keywords.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "scheduler/core/capacity.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"
#include "scheduler/state/token.h"

static void order_node(struct scheduler *scheduler, uint32_t node, const NodeOrder *order)
{
    if (scheduler->nodes[node].link)
        stream_send(scheduler->nodes[node].link->stream, order);
}

/* Where a worker stands among those of its job that stay. */
struct place {
    uint32_t world_size, local_rank, neighbours, group, groups;
    uint64_t gpus; /* of all on its node */
};

static bool is_first_on_node(const struct core_job *job, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (job->workers[i]->node == job->workers[index]->node)
            return false;
    return true;
}

static bool has_own_gpus(const struct core_worker *worker)
{
    return worker->gpus && !worker->job->demand.gpu_share;
}

/* A command's workers lie in the order of their ranks, and those of one node together. Programs come and go,
 * so for them this holds only until the job's first change of workers. */
static struct place find_place(const struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    bool is_gang = job->demand.kind == KIND_COMMAND;
    struct place place = {.world_size = is_gang ? job->world_size : 0};
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        bool counts = is_gang || worker_stays(other), is_first = is_first_on_node(job, i);
        place.world_size += !is_gang && counts;
        place.group = is_first && other->node == worker->node ? place.groups : place.group;
        place.groups += is_first;
        if (!counts || other->node != worker->node)
            continue;

        place.neighbours++;
        place.local_rank += has_own_gpus(worker) ? other->gpus < worker->gpus : other->rank < worker->rank;
        place.gpus |= other->gpus;
    }
    return place;
}

/* torchrun's variables. Each worker sees the GPUs of all on its node, so that LOCAL_RANK picks its own.
 * That cannot work for one that has a share of a GPU, which sees only that. */
static void describe_gang(const struct scheduler *scheduler, const struct core_worker *worker,
                          SpawnOrder *spawn, struct strings *env)
{
    const struct core_job *job = worker->job;
    struct place place = find_place(worker);
    spawn->gpus |= has_own_gpus(worker) ? place.gpus : 0;
    spawn->own_gpu =
        worker->gpus ? __builtin_popcountll(spawn->gpus & (lowest_gpus(worker->gpus, 1) - 1)) : -1;

    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {
        {"RANK", worker->rank},
        {"ROLE_RANK", worker->rank},
        {"WORLD_SIZE", place.world_size},
        {"ROLE_WORLD_SIZE", place.world_size},
        {"LOCAL_RANK", place.local_rank},
        {"TROUPE_LOCAL_RANK", place.local_rank},
        {"LOCAL_WORLD_SIZE", place.neighbours},
        {"GROUP_RANK", place.group},
        {"GROUP_WORLD_SIZE", place.groups},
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

static int count_survivors(const struct core_job *job)
{
    int count = 0;
    for (size_t i = 0; i < job->worker_count; i++)
        count += job->workers[i]->has_entered && job->workers[i]->state != WORKER_STOPPING;
    return count;
}

/* What a program may need to know before it has attached and joined. */
static void describe_attachment(const struct scheduler *scheduler, const struct core_job *job,
                                const Submission *submission, struct strings *env)
{
    if (scheduler->private_results) /* other nodes have a work folder for this */
        strings_add(env, string_format(OUTPUT_SCRATCH_VARIABLE "=%s/" OUTPUT_PRIVATE_SCRATCH,
                                       scheduler->private_results));

    bool is_newcomer = submission->kind == JOB_KIND__TRAINING;
    strings_add(env, string_copy(is_newcomer ? "TROUPE_NEWCOMER=1" : "TROUPE_NEWCOMER"));

    const JobSpec *spec = submission->spec;
    strings_add(env, string_format("TROUPE_SURVIVORS=%d", count_survivors(job)));
    strings_add(env, string_format("TROUPE_MAX_WORKERS=%u", (unsigned)spec->workers->max));
    if (is_newcomer &&
        strings_have(&(struct strings){spec->accepted, spec->n_accepted}, KEYWORD_NO_RENDEZVOUS)) {
        strings_add(env, string_copy("LOCAL_RANK"));
        strings_add(env, string_copy("WORLD_SIZE"));
    }
}

static void describe_command(const struct scheduler *scheduler, const struct core_worker *worker,
                             SpawnOrder *spawn, struct strings *env)
{
    const struct job *job = job_find(scheduler, worker->job->id);
    const JobSpec *spec = job->submission->spec;
    describe_gang(scheduler, worker, spawn, env);
    describe_attachment(scheduler, worker->job, job->submission, env);
    spawn->command = spec->command;
    spawn->n_command = spec->n_command;
    spawn->requirements = spec->requirements;
    spawn->pins = job->pins ? job->pins : spawn->pins;
    spawn->folder = scheduler->private_results ? spec->folder : spawn->folder;
    spawn->port = worker->rank > 0 ? job->port : 0;
    spawn->may_restart = spec->recovery->max_restarts > 0 || spec->workers->min < spec->workers->max;
}

void order_spawn(struct scheduler *scheduler, const struct core_worker *worker)
{
    struct job *job = job_find(scheduler, worker->job->id);
    const JobSpec *spec = job->submission->spec;
    job_log(scheduler, job, journal_of_rank(worker->rank, false), (struct log_entry){0}); /* creates it */

    ActorId actor = ACTOR_ID__INIT;
    actor.job = job->id;
    actor.worker = worker->id;

    JobOwner owner = JOB_OWNER__INIT;
    owner.name = job->submission->owner;
    owner.number = job->owner;
    owner.unix_user = scheduler->owners[job->owner]->settings->unix_user;

    struct short_string token = token_of_job(scheduler, job);
    SpawnOrder spawn = SPAWN_ORDER__INIT;
    spawn.actor = &actor;
    spawn.token = token.string;
    spawn.owner = job->owner > 0 ? &owner : NULL;
    spawn.memory = spec->resources->memory;
    spawn.shares_gpu = job_shares_gpus(spec);
    spawn.gpus = worker->gpus;
    spawn.cpus = spec->resources->cpus;
    spawn.rank = worker->rank;
    spawn.attempt = worker_attempt(worker);
    spawn.stop_timeout_ms = spec->recovery->stop_timeout;
    spawn.heartbeat_ms = heartbeat_of(spec);
    spawn.job_env = spec->env;
    spawn.n_job_env = spec->n_env;

    const ArraySpec *array = job->submission->array;
    struct strings env = {0};
    if (array)
        strings_add(&env, string_format("TROUPE_ARRAY_INDEX=%u", array->indices[0]));
    if (job_is_command(job))
        describe_command(scheduler, worker, &spawn, &env);
    if (spec->python_actor) {
        spawn.actor_command = spec->python_actor->command;
        spawn.n_actor_command = spec->python_actor->n_command;
    }
    spawn.passed_env = spec->passed_env;
    spawn.n_passed_env = spec->n_passed_env;
    spawn.secret_env = spec->secret_env;
    spawn.n_secret_env = spec->n_secret_env;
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
    const struct core_worker *placed = core_worker(core_job(&scheduler->core, job), worker);
    stop.is_quiet = placed && worker_takes_stop_order(placed);
    stop.signal = placed && !placed->job->demand.has_programs ? job_find(scheduler, job)->stop_signal : 0;

    NodeOrder order = NODE_ORDER__INIT;
    order.kind_case = NODE_ORDER__KIND_STOP;
    order.stop = &stop;
    order_node(scheduler, node, &order);
}

/* A command that prints faster than its reader reads must wait, as in a shell. */
static bool must_wait(const struct scheduler *scheduler)
{
    const struct job *job =
        scheduler->private_results ? job_find(scheduler, scheduler->core.first_job) : NULL;
    return job && job_passes_output(scheduler, job) && subscribers_are_behind(job);
}

void node_acknowledge(struct scheduler *scheduler, uint32_t node)
{
    NodeOrder order = NODE_ORDER__INIT;
    order.acknowledged =
        scheduler->unstored.count > 0 || must_wait(scheduler) ? 0 : scheduler->nodes[node].acknowledged;
    order_node(scheduler, node, &order);
}

void node_drop(struct scheduler *scheduler, uint32_t node, const char *reason)
{
    const char *name = scheduler->core.nodes[node].name;
    scheduler_log(scheduler, "node %s is gone: %s", name, reason);
    link_cut(&scheduler->nodes[node].link, STATUS_BROKEN, "this node was given up for lost");

    StoredOutage *outage = scheduler->nodes[node].outage = message_create(&stored_outage__descriptor);
    outage->since = clock_unix_seconds() - (double)(scheduler->now - scheduler->core.nodes[node].heard) / 1e3;
    outage->reason = string_copy(reason);

    /* If this fails, the node is declared lost again after a restart. */
    store_write_outage(scheduler->store, name, outage, &(struct error){0});
}
