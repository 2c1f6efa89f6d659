/* One of a worker's output streams, on its way to the scheduler. While the scheduler is slow the worker
 * waits. While it is away the worker goes on, and the beginning and the end of what it prints are held, as a
 * log would keep them. */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/reliable_stream.h"

struct output_pipe {
    struct loop *loop;
    struct reliable_stream *const *line; /* the agent's, which may become NULL */
    ActorId *actor;
    bool is_stderr;
    int fd; /* non-blocking; -1 if there is none, or once it has ended */

    struct watch *watch; /* NULL while it is not being read */
    struct text held;
    uint64_t dropped; /* from the middle of that */
};

/* At first, and whenever the line may have come up or have more room. */
void output_pipe_resume(struct output_pipe *pipe);

/* Sends all that has been printed so far, whatever the line's state. */
void output_pipe_drain(struct output_pipe *pipe);

/* Adds troupe's own words. */
void output_pipe_say(struct output_pipe *pipe, const struct text *words);

void output_pipe_close(struct output_pipe *pipe);
