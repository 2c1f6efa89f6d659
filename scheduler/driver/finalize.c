#include "scheduler/driver/finalize.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/driver/dependencies.h"
#include "scheduler/driver/persistence.h"
#include "scheduler/storage/checkpoints.h"
#include "scheduler/storage/original.h"

#include <stdlib.h>

struct finalization {
    struct scheduler *scheduler;
    struct job *job;
};

/* An actor or a group has next to no files. Finalizing it on the spot saves a transaction. */
static bool is_quick(struct scheduler *scheduler, const struct job *job)
{
    return submission_is_of_actor(job->submission) && !io_queue_is_busy(&scheduler->io, job->id);
}

static struct finalization *finalization_create(struct scheduler *scheduler, struct job *job)
{
    struct finalization *finalization = memory_new(1, sizeof *finalization);
    *finalization = (struct finalization){scheduler, job};
    return finalization;
}

/* I/O thread. */
static void finish_files(void *context)
{
    const struct scheduler *scheduler = ((struct finalization *)context)->scheduler;
    struct job *job = ((struct finalization *)context)->job;
    struct error err;
    FAULT_POINT("finalize");
    if (scheduler->private_results)
        return;

    if (job_files_finish(&job->files, job->submission->files, job->submission->n_files, &err) != STATUS_OK)
        scheduler_log(scheduler, "job %u: %s", job->id, err.message);

    char *uploads = scheduler_uploads_of(scheduler, job->submission->owner);
    if (!submission_is_of_actor(job->submission) &&
        original_keep(job->results.folder, job->submission, uploads, &scheduler->key, &err) != STATUS_OK)
        scheduler_log(scheduler, "job %u cannot be run again: %s", job->id, err.message);
    free(uploads);
}

static void record_end(struct scheduler *scheduler, struct job *job)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    EndRecord end = END_RECORD__INIT;
    end.state = (char *)job_state_name(placed->state);
    end.cause_case = placed->error ? END_RECORD__CAUSE_ERROR : END_RECORD__CAUSE__NOT_SET;
    end.error = placed->error;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_END;
    record.end = &end;
    job_record(scheduler, job, (Record *[]){&record}, 1);
}

/* I/O thread. */
static void sync_results(void *context)
{
    const struct finalization *finalization = context;
    struct error err;
    if (results_sync(&finalization->job->results, &err) != STATUS_OK)
        scheduler_log(finalization->scheduler, "job %u: %s", finalization->job->id, err.message);
}

static void store_end(void *context)
{
    struct scheduler *scheduler = ((struct finalization *)context)->scheduler;
    struct job *job = ((struct finalization *)context)->job;
    free(context);

    job->is_end_recorded = true;
    persistence_mark(scheduler, job);
    persistence_flush(scheduler, finalize_complete);
    io_queue_leave(&scheduler->io, job->id);
}

static void files_finished(void *context)
{
    struct finalization *finalization = context;
    record_end(finalization->scheduler, finalization->job);
    if (finalization->job->submission->kind == JOB_KIND__TRAINING)
        io_pool_run(finalization->scheduler->io.pool, sync_results, store_end, finalization);
    else
        store_end(finalization);
}

static void begin_turn(void *context)
{
    struct finalization *finalization = context;
    io_pool_run(finalization->scheduler->io.pool, finish_files, files_finished, finalization);
}

void finalize_begin(struct scheduler *scheduler, struct job *job)
{
    if (is_quick(scheduler, job)) {
        finish_files(&(struct finalization){scheduler, job});
        record_end(scheduler, job);
        job->is_end_recorded = true;
    } else {
        io_queue_enter(&scheduler->io, job->id, IO_IN_ORDER, begin_turn, finalization_create(scheduler, job));
    }
}

/* I/O thread. */
static void remove_leftovers(void *context)
{
    struct job *job = ((struct finalization *)context)->job;
    job_files_free(&job->files); /* for many files, that would hold up decisions */
    checkpoints_finish(&job->checkpoints);
    results_finish(&job->results);
}

static void release_job(void *context)
{
    struct scheduler *scheduler = ((struct finalization *)context)->scheduler;
    struct job *job = ((struct finalization *)context)->job;
    free(context);

    const JobInfo *info = job->stored_end->info;
    scheduler_log(scheduler, "%s %u %s%s%s", job->submission->kind == JOB_KIND__ACTOR ? "actor" : "job",
                  job->id, info->state, info->why_case ? ": " : "", info->why_case ? info->error : "");
    while (job->subscribers)
        subscriber_end(job->subscribers, job->stored_end);
    dependencies_note_end(scheduler, job, core_job(&scheduler->core, job->id)->state);
    core_forget(&scheduler->core, job->id);
    job_destroy(scheduler, job);
}

void finalize_complete(struct scheduler *scheduler, struct job *job, JobUpdate *update)
{
    struct finalization *finalization = finalization_create(scheduler, job);
    job->stored_end = update;
    if (is_quick(scheduler, job)) {
        remove_leftovers(finalization);
        release_job(finalization);
    } else {
        io_queue_run(&scheduler->io, job->id, IO_IN_ORDER, remove_leftovers, release_job, finalization);
    }
}
