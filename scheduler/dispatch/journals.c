#include "scheduler/dispatch/journals.h"

#include "base/clock.h"
#include "rpc/job/secrets.h"
#include "scheduler/dispatch/subscribers.h"

#include <stdlib.h>

void job_record(struct scheduler *scheduler, struct job *job, Record *const *records, size_t count)
{
    struct error err;
    for (size_t i = 0; i < count; i++)
        records[i]->time = records[i]->time ? records[i]->time : clock_unix_microseconds();
    job_check_write(scheduler, job, results_add_records(&job->results, records, count, &err), &err);
    subscribers_feed(job, JOURNAL_EVENTS);
}

void job_log(struct scheduler *scheduler, struct job *job, uint32_t journal, struct log_entry entry)
{
    struct error err;
    uint64_t unread = job_passes_output(scheduler, job) ? subscribers_offset(job, journal) : UINT64_MAX;
    job_check_write(scheduler, job, results_add_output(&job->results, journal, entry, unread, &err), &err);
    subscribers_feed(job, journal);
}

void job_note(struct scheduler *scheduler, struct job *job, uint32_t rank, const char *what)
{
    struct text line = {0};
    char *masked = secrets_mask_string(secrets_of(job->submission->spec), what);
    text_printf(&line, "[troupe: rank %u %s]\n", rank, masked);
    free(masked);
    job_log(scheduler, job, journal_of_rank(rank, job_has_stderr(job)),
            (struct log_entry){line.data, line.length, clock_unix_microseconds()});
    text_free(&line);
}
