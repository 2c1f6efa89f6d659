#include "scheduler/dispatch/journals.h"

#include "base/clock.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/subscribers.h"

void job_record(struct scheduler *scheduler, struct job *job, Record *const *records, size_t count)
{
    struct error err;
    for (size_t i = 0; i < count; i++)
        records[i]->time = records[i]->time ? records[i]->time : clock_unix_microseconds();
    job_check_write(scheduler, job, results_add_records(&job->results, records, count, &err), &err);
    subscribers_feed(job, JOURNAL_EVENTS);
}

void job_log(struct scheduler *scheduler, struct job *job, uint32_t journal, ProtobufCBinaryData text)
{
    struct error err;
    uint64_t unread = job_passes_output(scheduler, job) ? subscribers_offset(job, journal) : UINT64_MAX;
    job_check_write(scheduler, job, results_add_output(&job->results, journal, text, unread, &err), &err);
    subscribers_feed(job, journal);
}

void job_note(struct scheduler *scheduler, struct job *job, uint32_t rank, const char *what)
{
    struct text line = {0};
    text_printf(&line, "[troupe: rank %u %s]\n", rank, what);
    job_log(scheduler, job, journal_of_rank(rank, job_is_command(job)), message_bytes(&line));
    text_free(&line);
}
