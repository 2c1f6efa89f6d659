/* A client of the scheduler, on its user's event loop. It follows one job. */
#pragma once

#include "rpc/proto/job.pb-c.h"
#include "rpc/transport/contact.h"
#include "rpc/transport/loop.h"

#include <stddef.h>

struct client;

/* Lines come whole, without their newline, and are borrowed for the call. */
struct job_listener {
    void (*event)(void *context, const char *json);
    void (*output)(void *context, uint32_t rank, const char *line);

    /* Comes last, and once. STATUS_BROKEN with no job's error means that the scheduler is gone. */
    void (*ended)(void *context, enum status status, const char *error);
    void *context;
};

/* Submits the job and follows it to its end. */
struct client *client_submit(struct loop *loop, const struct contact *contact, const JobSpec *job,
                             const struct job_listener *listener);

/* `reason` is borrowed until the job ends. */
void client_cancel(struct client *client, const char *reason, int64_t grace_ms);

/* Once the loop has stopped for good, and before it is destroyed. Accepts NULL. */
void client_destroy(struct client *client);
