/* Reads a job's events and logs, as they are or to its end. */
#pragma once

#include "rpc/client/client.h"

struct watching {
    uint32_t job;
    uint32_t first_journal, end_journal; /* as in rpc/job/outputs.h */
    bool follows;
    bool is_unbuffered; /* a log's line is passed on before it is whole, as a prompt must be */
    int64_t deadline;   /* 0 for none */
    uint64_t *offsets;  /* by journal, where to begin; the rest are read from their start */
    size_t offset_count;

    /* For logs. `complete` is called whenever no line up to that time is yet to come, and with INT64_MAX once
     * all that has been written so far has come. `last_lines`, unless it is NULL, has each journal begin no
     * later than that many lines before its end. */
    void (*complete)(void *context, int64_t time);
    const uint64_t *last_lines;
    int64_t time; /* when the latest line was written, in Unix microseconds; 0 if that is not known */

    /* Gets each line with its ending, which only a last or a very long one lacks. */
    void (*line)(void *context, uint32_t journal, const char *text, size_t length);
    void *context;

    /* How the job stood at the end. The caller calls message_free on `info`. */
    JobInfo *info;
    enum status outcome;
};

/* While it follows, a scheduler that goes away has ten minutes to come back, and no line is lost or repeated.
 */
enum status client_watch(struct client *client, struct watching *watching, struct error *err);

/* Follows the job, and fails as it does, with its error. Frees `info`. */
enum status client_await_job(struct client *client, struct watching *watching, struct error *err);
