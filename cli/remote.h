/* What the commands that talk to a cluster share. */
#pragma once

#include "cli/job_names.h"

struct remote {
    const struct arguments *arguments;
    struct client client;
    struct job_ids jobs; /* that its operands name, or that it has submitted */
    uint32_t job;        /* the first of them */
};

/* Connects, has the command act, and closes. */
enum status remote_run(const struct command *command, const struct arguments *arguments, struct error *err);

/* Has `act` deal with each of the jobs as `remote->job`, whatever becomes of the others. It prints each
 * error, and fails if any has. */
enum status remote_for_each(struct remote *remote, enum status (*act)(struct remote *, struct error *),
                            struct error *err);

/* For a method that answers with a receipt. Prints any note in that. */
enum status remote_request(struct remote *remote, const char *method, const void *message, struct error *err);
