#include "scheduler/driver/finalize.h"

#include "rpc/proto/message.h"
#include "scheduler/dispatch/journals.h"
#include "scheduler/dispatch/subscribers.h"
#include "scheduler/storage/checkpoints.h"

void finalize_begin(struct scheduler *scheduler, struct job *job)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    struct error err;
    if (!scheduler->private_results &&
        job_files_finish(&job->files, job->submission->files, job->submission->n_files, &err) != STATUS_OK)
        scheduler_log(scheduler, "job %u: %s", job->id, err.message);

    EndRecord end = END_RECORD__INIT;
    end.state = (char *)job_state_name(placed->state);
    end.cause_case = placed->error ? END_RECORD__CAUSE_ERROR : END_RECORD__CAUSE__NOT_SET;
    end.error = placed->error;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_END;
    record.end = &end;
    job_record(scheduler, job, (Record *[]){&record}, 1);
    if (placed->demand.kind == KIND_TRAINING && results_sync(&job->results, &err) != STATUS_OK)
        scheduler_log(scheduler, "job %u: %s", job->id, err.message);
}

void finalize_complete(struct scheduler *scheduler, struct job *job, JobNews *news)
{
    const JobInfo *info = news->info;
    scheduler_log(scheduler, "%s %u %s%s%s", job->submission->kind == JOB_KIND__ACTOR ? "actor" : "job",
                  job->id, info->state, info->why_case ? ": " : "", info->why_case ? info->error : "");
    checkpoints_finish(&job->checkpoints);
    results_finish(&job->results);
    while (job->subscribers)
        subscriber_end(job->subscribers, news);
    message_free(news);
    core_forget(&scheduler->core, job->id);
    job_destroy(scheduler, job);
}
