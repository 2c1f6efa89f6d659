/* What the commands that talk to a cluster share. */
#pragma once

#include "cli/command.h"
#include "rpc/client/client.h"

struct remote {
    const struct arguments *arguments;
    struct client client;
    uint32_t job; /* the first operand, if the command is about a job */
};

/* Connects, has the command act, and closes. */
enum status remote_run(const struct command *command, const struct arguments *arguments, struct error *err);
