#include "scheduler/dispatch/info.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "scheduler/storage/history.h"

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

static void explain_hold(const struct scheduler *scheduler, const struct job *job, struct text *why)
{
    const Submission *submission = job->submission;
    size_t at = 0;
    while (at < submission->n_after && !job_find(scheduler, submission->after[at]))
        at++;
    if (at == submission->n_after) /* it is about to be released */
        return;

    text_printf(why, "it waits for job %u", submission->after[at]);
    if (job->awaited > 1)
        text_printf(why, " and %zu more", job->awaited - 1);
    text_printf(why, " to succeed");
}

static void describe_why(const struct scheduler *scheduler, const struct job *job, JobInfo *info)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    struct text why = {0};
    if (placed->error)
        text_printf(&why, "%s", placed->error);
    else if (placed->demand.is_held && job->submission->is_held)
        text_printf(&why, "it waits for its constructor's arguments");
    else if (placed->demand.is_held)
        explain_hold(scheduler, job, &why);
    else
        core_explain(&scheduler->core, placed, &why);
    if (!placed->error && placed->cause && why.length > 0)
        text_printf(&why, " (%s)", placed->cause);

    info->why_case = !why.data       ? JOB_INFO__WHY__NOT_SET
                     : placed->error ? JOB_INFO__WHY_ERROR
                                     : JOB_INFO__WHY_REASON;
    info->reason = why.data;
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
        item->avoided_for = job_has_ended(placed) ? 0 : seconds_avoided(&suspect->record, scheduler->now);
    }
}

/* A job file's settings tell its jobs apart. Those of `env` may be private. */
static char *describe_command(const JobSpec *spec)
{
    enum { MAX_BYTES = 2000 };
    const JobSource *source = spec->source;
    struct text line = {0};
    for (size_t i = 0; i < spec->n_command; i++)
        text_add_shell_word(&line, spec->command[i]);
    if (spec->n_command == 0 && (source || spec->model))
        text_add_shell_word(&line, basename(source ? source->path : spec->model->plugin));

    for (size_t i = 0; spec->n_command == 0 && source && i < source->n_settings; i++) {
        const char *setting = source->settings[i];
        if (strncmp(setting + strspn(setting, " "), "env", strlen("env")) != 0) {
            text_add_shell_word(&line, "--set");
            char *first_line = string_format("%.*s", (int)strcspn(setting, "\n"), setting);
            text_add_shell_word(&line, first_line);
            free(first_line);
        }
    }
    text_shorten(&line, MAX_BYTES);
    return text_release(&line);
}

static void describe_origin(const Submission *submission, JobInfo *info)
{
    info->owner = string_copy(submission->owner);
    info->submitter = string_copy(submission->submitter);
    info->command = describe_command(submission->spec);
    if (submission->array) {
        info->arrayed_case = JOB_INFO__ARRAYED_ARRAY;
        info->array = string_format("%u", submission->array->first_job);
        info->indexed_case = JOB_INFO__INDEXED_ARRAY_INDEX;
        info->array_index = submission->array->indices[0];
    }
    if (submission->rerun_of) {
        info->rerun_case = JOB_INFO__RERUN_RERUN_OF;
        info->rerun_of = string_format("%u", submission->rerun_of);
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
    describe_origin(job->submission, info);
    describe_why(scheduler, job, info);
    describe_suspects(scheduler, placed, info);
    info->priority = placed->demand.priority;
    info->min_workers = job->submission->spec->workers->min;
    info->max_workers = job->submission->spec->workers->max;
    info->step = placed->step;
    info->restarts = placed->restarts + placed->other_restarts;
    info->moves = placed->moves;
    info->resizes = placed->resizes;
    info->failed_case = job->failure ? JOB_INFO__FAILED_FAILURE : JOB_INFO__FAILED__NOT_SET;
    info->failure = job->failure ? message_copy(job->failure) : NULL;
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
    info->ended = clock_unix_seconds();
    info->end_case = JOB_INFO__END_ENDED;
    if (job_runs_command(placed) && placed->state != JOB_CANCELLED) {
        info->ending_case = JOB_INFO__ENDING_EXIT_CODE;
        info->exit_code = placed->state == JOB_FAILED && placed->exit_code == 0 ? 1 : placed->exit_code;
    }
    return update;
}

enum status job_look_up(struct scheduler *scheduler, uint32_t id, JobUpdate **out, struct error *err)
{
    struct job *job = job_find(scheduler, id);
    *out = job ? job_describe(scheduler, job) : NULL;
    enum status status = job ? STATUS_OK : history_find(scheduler->store, id, out, err);
    return *out                  ? STATUS_OK
           : status != STATUS_OK ? status
                                 : error_set(err, STATUS_FAILED, "there is no job %u", id);
}
