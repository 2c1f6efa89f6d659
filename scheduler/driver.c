#include "scheduler/driver.h"

#include "base/clock.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void scheduler_say(const struct scheduler *scheduler, const char *format, ...)
{
    struct text line = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&line, format, arguments);
    va_end(arguments);
    if (!scheduler->private_results)
        fprintf(stderr, "%s\n", text_string(&line));
    text_free(&line);
}

struct job *scheduler_job(const struct scheduler *scheduler, uint32_t id)
{
    return id < scheduler->job_capacity ? scheduler->jobs[id] : NULL;
}

struct worker *scheduler_worker(struct scheduler *scheduler, uint32_t job_id, uint32_t id)
{
    struct job *job = scheduler_job(scheduler, job_id);
    if (!job || !core_worker(core_job(&scheduler->core, job_id), id))
        return NULL;
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->id == id)
            return job->workers[i];

    struct worker *worker = *APPEND(job->workers, job->worker_count) = memory_new(1, sizeof *worker);
    worker->id = id;
    return worker;
}

void link_cut(struct link **link, enum status status, const char *why)
{
    if (*link) {
        (*link)->state = LINK_CUT;
        stream_finish((*link)->stream, status, why);
    }
    *link = NULL;
}

/* Those that the core no longer has; with no `placed`, all. */
static void drop_workers(struct job *job, const struct core_job *placed)
{
    for (size_t i = job->worker_count; i-- > 0;) {
        struct worker *worker = job->workers[i];
        if (core_worker(placed, worker->id))
            continue;

        link_cut(&worker->link, STATUS_INTERRUPTED, "this worker no longer counts");
        message_free(worker->endpoint);
        free(worker->address);
        free(worker->stuck);
        message_free(worker->profile);
        free(worker);
        job->workers[i] = job->workers[--job->worker_count];
    }
}

char *job_folder(const struct scheduler *scheduler, uint32_t id)
{
    return scheduler->private_results ? string_copy(scheduler->private_results)
                                      : string_format("%s/%u", scheduler->job_folders, id);
}

struct job *job_create(struct scheduler *scheduler, uint32_t id, Submission *submission)
{
    while (scheduler->job_capacity <= id)
        *APPEND(scheduler->jobs, scheduler->job_capacity) = NULL;

    struct job *job = scheduler->jobs[id] = memory_new(1, sizeof *job);
    *job = (struct job){id,
                        submission,
                        {job_folder(scheduler, id), .is_durable = !scheduler->private_results},
                        .submitted = (double)clock_unix_microseconds() / 1e6,
                        .checkpoint_lock = -1};
    job->files.results = job->results.folder;
    scheduler->live_jobs++;
    if (submission->owner)
        owners_expect(scheduler, submission->owner);
    return job;
}

/* What it inherits comes first, so that after a crash all of this is done again. */
enum status job_create_results(struct scheduler *scheduler, struct job *job, struct error *err)
{
    const Submission *submission = job->submission;
    enum status status = STATUS_OK;
    if (submission->spec->resumed_job) {
        char *earlier = job_folder(scheduler, submission->spec->resumed_job);
        status = job_files_inherit(&job->files, earlier, submission->files, submission->n_files, err);
        free(earlier);
    }
    if (status == STATUS_OK && submission->kind == JOB_KIND__TRAINING)
        status = checkpoints_open(scheduler, job, err);
    if (status == STATUS_OK)
        status = results_create(&job->results, submission->description, submission->spec->n_env > 0, err);
    if (status == STATUS_OK && scheduler->private_results)
        checkpoints_lock_results(job);
    return status;
}

void job_destroy(struct scheduler *scheduler, struct job *job)
{
    scheduler->jobs[job->id] = NULL;
    scheduler->live_jobs--;
    drop_workers(job, NULL);
    if (job->checkpoint_lock >= 0)
        close(job->checkpoint_lock);
    job_files_free(&job->files);
    free(job->data);
    message_free(job->membership);
    message_free(job->submission);
    free(job->workers);
    free(job->results.folder);
    free(job->fault);
    free(job);
}

bool job_wrote(struct scheduler *scheduler, struct job *job, enum status status, const struct error *err)
{
    if (status != STATUS_OK && !job->fault) {
        struct error advised = *err;
        retention_advise(scheduler, &advised);
        job->fault = string_copy(advised.message);
        *APPEND(scheduler->faulted.items, scheduler->faulted.count) = job->id;
    }
    return status == STATUS_OK;
}

bool job_record(struct scheduler *scheduler, struct job *job, Record *const *records, size_t count)
{
    struct error err;
    for (size_t i = 0; i < count; i++)
        records[i]->time = records[i]->time ? records[i]->time : clock_unix_microseconds();
    bool is_written =
        job_wrote(scheduler, job, results_add_records(&job->results, records, count, &err), &err);
    followers_feed(job, JOURNAL_EVENTS);
    return is_written;
}

void job_log(struct scheduler *scheduler, struct job *job, uint32_t journal, ProtobufCBinaryData text)
{
    struct error err;
    uint64_t unread = job_passes_output(scheduler, job) ? followers_offset(job, journal) : UINT64_MAX;
    job_wrote(scheduler, job, results_add_output(&job->results, journal, text, unread, &err), &err);
    followers_feed(job, journal);
}

void job_note(struct scheduler *scheduler, struct job *job, uint32_t rank, const char *what)
{
    struct text line = {0};
    text_printf(&line, "[troupe: rank %u %s]\n", rank, what);
    job_log(scheduler, job, journal_of_rank(rank, job->submission->kind == JOB_KIND__COMMAND),
            message_bytes(&line));
    text_free(&line);
}

static void record_end(struct scheduler *scheduler, struct job *job, const struct core_job *placed)
{
    struct error err;
    if (!scheduler->private_results &&
        job_files_finish(&job->files, job->submission->files, job->submission->n_files, &err) != STATUS_OK)
        scheduler_say(scheduler, "job %u: %s", job->id, err.message);

    EndRecord end = END_RECORD__INIT;
    end.state = (char *)job_state_name(placed->state);
    end.cause_case = placed->error ? END_RECORD__CAUSE_ERROR : END_RECORD__CAUSE__NOT_SET;
    end.error = placed->error;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_END;
    record.end = &end;
    job_record(scheduler, job, (Record *[]){&record}, 1);
    if (placed->demand.kind == KIND_TRAINING && results_sync(&job->results, &err) != STATUS_OK)
        scheduler_say(scheduler, "job %u: %s", job->id, err.message);
}

static void take_change(struct scheduler *scheduler, uint32_t id)
{
    struct job *job = scheduler_job(scheduler, id);
    const struct core_job *placed = core_job(&scheduler->core, id);
    drop_workers(job, placed);
    job->was_requeued |= placed->state == JOB_QUEUED && job->started > 0;
    if (placed->state == JOB_RUNNING && job->started == 0)
        job->started = (double)clock_unix_microseconds() / 1e6;
    if (job_has_ended(placed))
        record_end(scheduler, job, placed);

    if (!job->is_unstored)
        *APPEND(scheduler->unstored.items, scheduler->unstored.count) = id;
    job->is_unstored = true;
}

static void carry_out(struct scheduler *scheduler, const struct effect *effect)
{
    const struct core_worker *worker = core_worker(core_job(&scheduler->core, effect->job), effect->worker);
    if (effect->kind == EFFECT_STOP)
        order_stop(scheduler, effect->node, effect->job, effect->worker, effect->number);
    else if (effect->kind == EFFECT_DROP_NODE)
        node_drop(scheduler, effect->node);
    else if (effect->kind == EFFECT_SPAWN && worker)
        order_spawn(scheduler, worker);
    else if (effect->kind == EFFECT_CALL && worker)
        order_call(scheduler, worker, effect->call);
    else if (effect->kind == EFFECT_STOP_REQUEST && worker)
        order_stop_request(scheduler, worker);
}

/* If the store fails, running jobs go on and it is tried again at each tick. Nothing is acknowledged
 * meanwhile, and no job is seen to end. */
static void decide_once(struct scheduler *scheduler, struct event event)
{
    event.now = scheduler->now;
    struct effects effects = core_step(&scheduler->core, &event);
    for (size_t i = 0; i < effects.count; i++)
        if (effects.items[i].kind == EFFECT_CHANGED)
            take_change(scheduler, effects.items[i].job);

    if (scheduler->unstored.count > 0 && (effects.count > 0 || event.kind == EVENT_TICK)) {
        bool was_failing = scheduler->store_failure.message[0];
        if (ledger_flush(scheduler, &scheduler->store_failure) == STATUS_OK)
            scheduler->store_failure.message[0] = '\0';
        else if (!was_failing)
            scheduler_say(scheduler, "%s", scheduler->store_failure.message);
    }

    for (size_t i = 0; i < effects.count; i++) {
        struct job *changed =
            effects.items[i].kind == EFFECT_CHANGED ? scheduler_job(scheduler, effects.items[i].job) : NULL;
        if (changed)
            followers_locate(changed);
        carry_out(scheduler, &effects.items[i]);
    }
    free(effects.items);
}

/* A job's files are written before the event that they came with, which might be its end. */
static void tell_faults(struct scheduler *scheduler)
{
    while (scheduler->faulted.count > 0) {
        const struct job *job =
            scheduler_job(scheduler, scheduler->faulted.items[--scheduler->faulted.count]);
        if (job)
            decide_once(scheduler,
                        (struct event){EVENT_JOB_WRITE_FAILED, .job = job->id, .text = job->fault});
    }
}

void scheduler_decide(struct scheduler *scheduler, struct event event)
{
    tell_faults(scheduler);
    decide_once(scheduler, event);
}
