/* A job whose one worker is this process's parent: a program that was started with no launcher. It has no
 * node agent, so this stands in for one. The worker is always heard, however long it sits in a debugger, and
 * it counts as having exited once it has closed its actor. */
#pragma once

#include "rpc/client/attach.h"
#include "rpc/transport/server.h"
#include "scheduler/state/job.h"

#include <sys/types.h>

struct hosting {
    struct scheduler *scheduler;
    const struct server *server;
    pid_t program;
    uint32_t job;
    bool has_connected, is_interrupted;
};

/* Takes the submission, and fills in *ticket, which has the scheduler's contact. */
enum status hosting_begin(struct hosting *hosting, Submission *submission, struct attachment *ticket,
                          struct error *err);

/* Before each of the core's ticks. */
void hosting_tick(const struct hosting *hosting);

/* Cancels the job, which goes on until the program has its checkpoint. */
void hosting_interrupt(struct hosting *hosting);

/* Turns the loop until the job has ended, and returns how. The message is empty if the program knows it. */
enum status hosting_await_end(struct hosting *hosting, struct error *err);
