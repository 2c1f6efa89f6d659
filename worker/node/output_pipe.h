/* Forwards a worker's stdout or stderr to the scheduler. While the scheduler is slow, the worker waits. While
 * the scheduler is unreachable, the worker goes on, and the beginning and the end of its output are buffered,
 * as a full log would keep them. The job's secrets are masked before anything leaves the node. */
#pragma once

#include "base/string_list.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/reliable_stream.h"

struct output_pipe {
    struct loop *loop;
    struct reliable_stream *const *scheduler; /* the agent's, which may become NULL */
    ActorId *actor;
    bool is_stderr;
    struct strings secrets; /* borrowed */
    int fd;                 /* non-blocking; -1 if there is none, or once it has ended */

    struct watch *watch;   /* NULL while it is not being read */
    struct text held_back; /* which may be the start of a secret */
    struct text buffered;
    uint64_t dropped; /* bytes, from the middle of the buffer */

    struct output_piece {
        size_t end; /* in the buffer */
        int64_t time;
    } * pieces;
    size_t piece_count;
};

/* Call it at first, and whenever the stream may have connected or drained. */
void output_pipe_resume(struct output_pipe *pipe);

/* Sends all that has been printed so far, whatever the stream's state. */
void output_pipe_drain(struct output_pipe *pipe);

/* Adds a message of troupe's own to the output. */
void output_pipe_add_message(struct output_pipe *pipe, const struct text *message);

/* Drains it for the last time, and closes it. */
void output_pipe_finish(struct output_pipe *pipe);
void output_pipe_close(struct output_pipe *pipe);
