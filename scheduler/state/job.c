#include "scheduler/state/job.h"

#include "base/clock.h"
#include "base/folder.h"
#include "rpc/proto/message.h"
#include "scheduler/state/lease.h"
#include "scheduler/state/owner.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct job *job_create(const struct scheduler *scheduler, uint32_t id, Submission *submission)
{
    char *folder = scheduler_job_folder(scheduler, id);
    struct job *job = memory_new(1, sizeof *job);
    *job = (struct job){
        .id = id,
        .owner = owner_number(scheduler, submission->owner),
        .submission = submission,
        .results = {folder, .is_durable = !scheduler->private_results},
        .checkpoints = {submission, folder},
        .files = {.results = folder},
        .submitted = clock_unix_seconds(),
        .checkpoint_lock = -1,
    };
    return job;
}

void job_add(struct scheduler *scheduler, struct job *job)
{
    while (scheduler->job_capacity <= job->id)
        *APPEND(scheduler->jobs, scheduler->job_capacity) = NULL;
    scheduler->jobs[job->id] = job;
    scheduler->live_jobs++;
    if (job->submission->lease)
        lease_get(scheduler, job->submission->lease);
}

void job_destroy(struct scheduler *scheduler, struct job *job)
{
    if (job_find(scheduler, job->id)) {
        scheduler->jobs[job->id] = NULL;
        scheduler->live_jobs--;
    }

    job_drop_workers(job, NULL);
    if (job->checkpoint_lock >= 0)
        close(job->checkpoint_lock);
    job_files_free(&job->files);
    free(job->data);
    free(job->pins);
    free(job->dependents.items);
    message_free(job->failure);
    message_free(job->membership);
    message_free(job->stored_end);
    message_free(job->submission);
    free(job->workers);
    free(job->results.folder);
    free(job->write_error);
    free(job);
}

/* The folder counts as made once it has its events. So they come last, and after a crash all is done again.
 */
enum status job_create_results(const struct scheduler *scheduler, struct job *job, struct error *err)
{
    const Submission *submission = job->submission;
    const JobSpec *spec = submission->spec;
    char *resumed = spec->resumed_job ? scheduler_job_folder(scheduler, spec->resumed_job) : NULL;
    enum status status =
        resumed ? job_files_inherit(&job->files, resumed, submission->files, submission->n_files, err)
                : STATUS_OK;
    if (status == STATUS_OK && !scheduler->private_results)
        status = checkpoints_note_dir(&job->checkpoints, err);
    if (status == STATUS_OK && resumed && spec->resumed_case == JOB_SPEC__RESUMED_RESUMED_STEP)
        status = checkpoints_inherit(&job->checkpoints, resumed, err);
    free(resumed);

    if (status == STATUS_OK)
        status = results_create(&job->results, submission->description, spec->n_env > 0, err);
    if (status == STATUS_OK && scheduler->private_results && job->checkpoint_lock < 0)
        job->checkpoint_lock = checkpoints_lock_results(job->results.folder);
    return status;
}

enum status job_continue_results(struct job *job, struct error *err)
{
    char *checkpoints = checkpoints_folder(&job->checkpoints);
    folder_remove_matching(checkpoints, OUTPUT_DRAFT_GLOB);
    free(checkpoints);

    job->was_requeued = true;
    if (job->checkpoint_lock < 0)
        job->checkpoint_lock = checkpoints_lock_results(job->results.folder);
    return results_continue(&job->results, err);
}

struct job *job_find(const struct scheduler *scheduler, uint32_t id)
{
    return id < scheduler->job_capacity ? scheduler->jobs[id] : NULL;
}

struct job *job_find_actor(const struct scheduler *scheduler, uint32_t owner, const char *name)
{
    for (size_t id = scheduler->core.first_job; id < scheduler->job_capacity; id++) {
        struct job *job = scheduler->jobs[id];
        if (job && job->owner == owner && job->submission->kind == JOB_KIND__ACTOR &&
            strcmp(job->submission->spec->name, name) == 0 && !core_job(&scheduler->core, job->id)->error)
            return job;
    }
    return NULL;
}

struct worker *job_worker(const struct job *job, uint32_t id)
{
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->id == id)
            return job->workers[i];
    return NULL;
}

struct worker *worker_find(struct scheduler *scheduler, uint32_t job_id, uint32_t id)
{
    struct job *job = job_find(scheduler, job_id);
    if (!job || !core_worker(core_job(&scheduler->core, job_id), id))
        return NULL;

    struct worker *worker = job_worker(job, id);
    if (!worker)
        worker = *APPEND(job->workers, job->worker_count) = memory_new(1, sizeof *worker);
    worker->id = id;
    return worker;
}

void job_drop_workers(struct job *job, const struct core_job *placed)
{
    for (size_t i = job->worker_count; i-- > 0;) {
        struct worker *worker = job->workers[i];
        if (core_worker(placed, worker->id))
            continue;

        link_cut(&worker->link, STATUS_INTERRUPTED, "this worker no longer counts");
        message_free(worker->endpoint);
        free(worker->address);
        free(worker->failure);
        free(worker->stuck);
        text_free(&worker->last_output[0]);
        text_free(&worker->last_output[1]);
        message_free(worker->profile);
        free(worker);
        job->workers[i] = job->workers[--job->worker_count];
    }
}

bool job_check_write(struct scheduler *scheduler, struct job *job, enum status status,
                     const struct error *err)
{
    if (status != STATUS_OK && !job->write_error) {
        struct error advised = *err;
        scheduler_add_disk_warning(scheduler, &advised);
        job->write_error = string_copy(advised.message);
        *APPEND(scheduler->failed_writes.items, scheduler->failed_writes.count) = job->id;
    }
    return status == STATUS_OK;
}
