#include "scheduler/dispatch/node_orders.h"

#include "base/numbers.h"
#include "base/string_list.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/state/node.h"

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
    struct job *job = job_find(scheduler, worker->job->id);
    const JobSpec *spec = job->submission->spec;
    job_log(scheduler, job, journal_of_rank(worker->rank, false), (ProtobufCBinaryData){0}); /* creates it */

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
    stop.signal = job_find(scheduler, job) ? job_find(scheduler, job)->stop_signal : 0;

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

void node_drop(struct scheduler *scheduler, uint32_t node)
{
    const char *name = scheduler->core.nodes[node].name;
    scheduler_log(scheduler, "node %s is gone", name);
    link_cut(&scheduler->nodes[node].link, STATUS_BROKEN, "this node was given up for lost");

    /* If this fails, the node is declared lost again after a restart. */
    store_write_node(scheduler->store, name, NULL, 0, &(struct error){0});
}
