/* A client of the scheduler. Its calls need the loop's lock, and turn the loop while they wait. */
#pragma once

#include "base/string_list.h"
#include "rpc/files/sender.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/channel.h"

enum { CLIENT_NAMES_AT_ONCE = 4096 }; /* of files, in one message */

#define CLIENT_MAY_BE_QUEUED "the job may have been queued, so see `troupe jobs` before you submit it again"

/* Zeroed but for the first two, it is ready. */
struct client {
    struct loop *loop;
    struct contact contact;
    struct channel *channel;
    bool is_abandoned;  /* a callback sets it to end every wait, with STATUS_INTERRUPTED */
    int64_t timeout_ms; /* of client_ask; 0 waits as long as the connection lasts */
};

/* Reads the cluster file, or if that is NULL the one in TROUPE_CLUSTER, and makes a loop. */
enum status client_open(struct client *client, const char *file, struct error *err);

/* With its loop. Accepts a zeroed one. */
void client_close(struct client *client);

/* For the calls that are made from now on. It must be well formed. */
void client_set_token(struct client *client, const char *token);

/* One call, for those who make their own. Set the first three fields. */
struct exchange {
    enum status (*take)(void *context, const void *reply, struct error *err); /* a failure ends the call */
    void (*drained)(void *context);
    void *context;

    struct client *client;
    struct stream *stream; /* NULL once it is over */
    enum status status;
    struct error failure;
};

/* With no `request`, the caller sends and finishes. */
void exchange_start(struct exchange *exchange, struct client *client, const char *method,
                    const void *request);
void exchange_fail(struct exchange *exchange, enum status status); /* `failure` is set */

/* Sends as many as there is room for, and finishes after the last. Call it at first, and from `drained`. */
void exchange_send_files(struct exchange *exchange, struct file_sender *sender);

/* If `deadline` passes, the call is dropped, with STATUS_INTERRUPTED. STATUS_BROKEN means that the scheduler
 * is away. */
enum status exchange_wait(struct exchange *exchange, int64_t deadline, struct error *err);

/* Returns at once. Its reply goes to `handler`, which may be NULL. */
struct stream *client_tell(struct client *client, const char *method, const void *request,
                           const struct stream_handler *handler, void *context);

/* Every reply, in a list that the caller frees with replies_free even after a failure. Success means at least
 * `least` of them. */
struct replies {
    void **items;
    size_t count;
};
enum status client_ask(struct client *client, const char *method, const void *request, size_t least,
                       struct replies *out, struct error *err);
void replies_free(struct replies *replies);

/* For a method that takes a JobQuery and has one reply: "Status" gives a JobInfo. *reply is NULL after a
 * failure, and otherwise the caller calls message_free. */
enum status client_ask_about_job(struct client *client, const char *method, uint32_t job, void **reply,
                                 struct error *err);

/* submit.c. Uploads what the job needs, and changes its paths to match, unless the cluster is private or the
 * job is a rerun. The jobs of an array follow *job. */
enum status client_submit(struct client *client, Submission *submission, uint32_t *job, struct error *err);

static inline size_t submission_count_jobs(const Submission *submission)
{
    return submission->array ? submission->array->n_indices : 1;
}

/* The results' job.yaml is `described`. The caller calls message_free. */
Submission *submission_of_job(const JobSpec *spec, const JobSpec *described);
