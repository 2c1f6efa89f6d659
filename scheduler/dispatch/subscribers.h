/* Clients that wait on a job, with Watch or Locate. A watcher is sent the job's journals from the disk, as
 * fast as it reads them, so a slow or suspended client costs no memory. */
#pragma once

#include "scheduler/state/job.h"

/* Its stream's handler owns it. */
struct subscriber {
    struct subscriber *next, **link; /* in its job's list; `link` is NULL while it is in none */
    struct scheduler *scheduler;
    struct stream *stream;
    bool was_asked; /* its request has come */
    uint32_t job;

    /* Watch. */
    char *folder; /* NULL for Locate */
    struct position {
        uint64_t offset;
        bool may_have_more;
        int64_t time; /* of the latest text that was sent, if the watch is merged */
    } * positions;    /* by journal */
    uint32_t first_journal, end_journal;
    bool is_merged;
    JobUpdate *last; /* is sent when the journals have been read to their ends */

    /* Locate. */
    uint32_t life; /* which of the actor's processes the client has already found, or 0 */
};

void subscriber_add(struct subscriber *subscriber, struct job *job);
void subscriber_remove(struct subscriber *subscriber); /* if it is in a list */

/* Sends a watcher as much as its stream has room for. */
void subscriber_feed(struct subscriber *subscriber);

/* Answers a Locate, if the actor has become ready or has died. */
void subscriber_try_locate(struct subscriber *subscriber);

/* Answers a Locate with the worker's address, or if that is NULL with why there is none. */
void subscriber_send_location(struct subscriber *subscriber, const struct worker *worker, const char *cause);

/* Tells it that the job has ended. `update` is copied. */
void subscriber_end(struct subscriber *subscriber, const JobUpdate *update);

/* For all of a job's subscribers: when a journal has grown, and when its workers have changed. */
void subscribers_feed(struct job *job, uint32_t journal);
void subscribers_locate(struct job *job);

/* Of the first client that watched the job's logs, which is the caller of `troupe run`: how far it has read,
 * and whether it is far behind. If there is none, it has read nothing and is behind. */
uint64_t subscribers_offset(const struct job *job, uint32_t journal);
bool subscribers_are_behind(const struct job *job);
