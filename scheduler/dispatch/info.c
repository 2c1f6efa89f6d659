#include "scheduler/dispatch/info.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "scheduler/state/node.h"

#include <stdlib.h>
#include <string.h>

static const char *worker_state_name(const struct core_worker *worker)
{
    if (worker->state == WORKER_STOPPING || worker->is_leaving)
        return worker->state == WORKER_STOPPING ? "stopping" : "leaving";
    if (worker->is_done)
        return "exiting";
    if (worker->job->demand.kind == KIND_GROUP)
        return "reserved";
    if (worker->job->demand.kind == KIND_TRAINING && worker->state == WORKER_READY)
        return worker->is_member && worker->job->phase != GROUP_BROKEN ? "running" : "waiting";
    return worker->state >= (worker->job->demand.kind == KIND_COMMAND ? WORKER_STARTED : WORKER_READY)
               ? "running"
               : "starting";
}

static WorkerInfo *describe_worker(struct scheduler *scheduler, const struct core_worker *placed)
{
    const struct worker *worker = worker_find(scheduler, placed->job->id, placed->id);
    WorkerInfo *info = message_create(&worker_info__descriptor);
    info->rank = placed->rank;
    info->pid = worker->pid;
    info->node = string_copy(scheduler->core.nodes[placed->node].name);
    info->state = string_copy(worker_state_name(placed));
    if (worker->stuck) {
        info->trouble_case = WORKER_INFO__TROUBLE_STUCK;
        info->stuck = string_copy(worker->stuck);
    }
    info->steps = worker->profile ? worker->profile->steps : 0;
    for (size_t i = 0; worker->profile && i < worker->profile->n_phases; i++)
        *MESSAGE_APPEND(info, phases) = message_copy(worker->profile->phases[i]);
    return info;
}

static void describe_why(const struct core *core, const struct core_job *placed, JobInfo *info)
{
    struct text why = {0};
    if (placed->error)
        text_printf(&why, "%s", placed->error);
    else
        core_explain(core, placed, &why);
    if (!placed->error && placed->cause && why.length > 0)
        text_printf(&why, " (%s)", placed->cause);

    info->why_case = !why.data       ? JOB_INFO__WHY__NOT_SET
                     : placed->error ? JOB_INFO__WHY_ERROR
                                     : JOB_INFO__WHY_REASON;
    info->reason = why.data;
}

static double seconds_avoided(const struct scheduler *scheduler, const struct failure_record *record)
{
    return record->avoided_until > scheduler->now ? (double)(record->avoided_until - scheduler->now) / 1e3
                                                  : 0;
}

static void describe_suspects(const struct scheduler *scheduler, const struct core_job *placed, JobInfo *info)
{
    for (size_t i = 0; i < placed->suspect_count; i++) {
        const struct suspect *suspect = &placed->suspects[i];
        if (suspect->record.back_offs == 0)
            continue;

        SuspectInfo *item = *APPEND(info->suspects, info->n_suspects) =
            message_create(&suspect_info__descriptor);
        item->node = string_copy(scheduler->core.nodes[suspect->node].name);
        item->reason = string_copy(suspect->record.cause);
        item->avoided_for = job_has_ended(placed) ? 0 : seconds_avoided(scheduler, &suspect->record);
    }
}

static int by_rank(const void *a, const void *b)
{
    int64_t left = (*(WorkerInfo *const *)a)->rank, right = (*(WorkerInfo *const *)b)->rank;
    return (left > right) - (left < right);
}

JobUpdate *job_describe(struct scheduler *scheduler, struct job *job)
{
    static const char *const kinds[] = {"training", "command", "actor", "group"};
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    JobUpdate *update = message_create(&job_update__descriptor);
    JobInfo *info = update->info = message_create(&job_info__descriptor);

    info->id = string_format("%u", job->id);
    info->name = string_copy(job->submission->spec->name);
    info->kind = string_copy(kinds[placed->demand.kind]);
    info->state = string_copy(job_state_name(job->live_state));
    describe_why(&scheduler->core, placed, info);
    describe_suspects(scheduler, placed, info);
    info->priority = placed->demand.priority;
    info->min_workers = job->submission->spec->workers->min;
    info->max_workers = job->submission->spec->workers->max;
    info->step = placed->step;
    info->restarts = placed->restarts;
    info->submitted = job->submitted;
    info->started = job->started;
    info->start_case = job->started > 0 ? JOB_INFO__START_STARTED : JOB_INFO__START__NOT_SET;

    for (size_t i = 0; i < placed->worker_count; i++)
        *APPEND(info->workers, info->n_workers) = describe_worker(scheduler, placed->workers[i]);
    if (info->workers)
        qsort(info->workers, info->n_workers, sizeof *info->workers, by_rank);
    return update;
}

JobUpdate *job_describe_end(struct scheduler *scheduler, struct job *job)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    JobUpdate *update = job_describe(scheduler, job);
    JobInfo *info = update->info;
    update->status = (int32_t)placed->status;
    free(info->state);
    info->state = string_copy(job_state_name(placed->state));
    info->ended = (double)clock_unix_microseconds() / 1e6;
    info->end_case = JOB_INFO__END_ENDED;
    if (job_runs_command(placed) && placed->state != JOB_CANCELLED) {
        info->ending_case = JOB_INFO__ENDING_EXIT_CODE;
        info->exit_code = placed->state == JOB_FAILED && placed->exit_code == 0 ? 1 : placed->exit_code;
    }
    return update;
}

bool info_is_of_actor(const JobInfo *info)
{
    return strcmp(info->kind, "actor") == 0 || strcmp(info->kind, "group") == 0;
}

static enum status take_update(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                               struct error *err)
{
    JobUpdate *update = message_unpack(&job_update__descriptor, blobs[0]);
    if (update && update->info) {
        *(JobUpdate **)context = update;
        return STATUS_OK;
    }
    message_free(update);
    return error_set(err, STATUS_FAILED, "the record of job %lld in " STORE_FILE_NAME " is damaged",
                     (long long)id);
}

enum status job_look_up(struct scheduler *scheduler, uint32_t id, JobUpdate **out, struct error *err)
{
    struct job *job = job_find(scheduler, id);
    *out = job ? job_describe(scheduler, job) : NULL;
    enum status status =
        job ? STATUS_OK : store_read_ended_jobs(scheduler->store, id, id, take_update, out, err);
    return *out                  ? STATUS_OK
           : status != STATUS_OK ? status
                                 : error_set(err, STATUS_FAILED, "there is no job %u", id);
}

static const char *node_state_name(const struct core_node *node)
{
    if (node->state != NODE_UP)
        return node->state == NODE_SILENT ? "silent" : "lost";
    for (const struct core_worker *worker = node->workers; node->drain && worker; worker = worker->next)
        if (!worker_stays(worker))
            return "draining";
    return node->drain ? "drained" : node->record.avoided_until ? "avoided" : "up";
}

/* Leaves `why` empty if nothing is held against the node. */
static void explain_avoidance(const struct scheduler *scheduler, uint32_t index, struct text *why)
{
    const struct core *core = &scheduler->core;
    const struct failure_record *record = &core->nodes[index].record;
    if (record->avoided_until)
        text_printf(why, "avoided for %.0fs more: %s", seconds_avoided(scheduler, record), record->cause);

    for (size_t i = 0; why->length == 0 && i < core->suspicious.count; i++) {
        const struct core_job *job = core->suspicious.items[i];
        const struct suspect *suspect = core_suspect(job, index);
        if (suspect && suspect->record.avoided_until)
            text_printf(why, "avoided by job %u for %.0fs more: %s", job->id,
                        seconds_avoided(scheduler, &suspect->record), suspect->record.cause);
        else if (suspect && suspect->record.back_offs > 0)
            text_printf(why, "was avoided by job %u: %s", job->id, suspect->record.cause);
    }
}

NodeInfo *node_get_info(const struct scheduler *scheduler, uint32_t index)
{
    const struct core_node *node = &scheduler->core.nodes[index];
    const NodeHello *hello = scheduler->nodes[index].hello;
    NodeInfo *info = message_create(&node_info__descriptor);
    info->name = string_copy(node->name);
    info->state = string_copy(node_state_name(node));
    info->address = string_copy(hello->host);
    info->cpus = node->cpus;
    info->free_cpus = node->free_cpus;
    info->gpus = __builtin_popcountll(node->gpus);
    info->free_gpus = __builtin_popcountll(node->free_gpus);
    for (const struct core_worker *worker = node->workers; worker; worker = worker->next)
        info->workers += worker->job->demand.kind != KIND_GROUP;
    for (size_t i = 0; i < hello->n_labels; i++)
        *APPEND(info->labels, info->n_labels) = string_copy(hello->labels[i]);
    info->heartbeat_delay = (double)scheduler->nodes[index].heartbeat_delay_ms / 1e3;

    struct text why = {0};
    explain_avoidance(scheduler, index, &why);
    info->why_case = why.data ? NODE_INFO__WHY_REASON : NODE_INFO__WHY__NOT_SET;
    info->reason = why.data;
    return info;
}
