#include "worker/node/output_pipe.h"

#include "base/numbers.h"
#include "rpc/proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    PIECE_BYTES = 64 << 10,    /* a pipe's usual capacity */
    IN_FLIGHT_BYTES = 4 << 20, /* of the whole node */
    MAX_BUFFERED_BYTES = 12 << 20,
    HEAD_BYTES = 2 << 20,
    TAIL_BYTES = 5 << 20, /* so the notice of what was dropped is within what a full log keeps */
};

static void send_text(const struct output_pipe *pipe, const char *text, size_t length)
{
    Output output = OUTPUT__INIT;
    output.is_stderr = pipe->is_stderr;
    NodeReport report = NODE_REPORT__INIT;
    report.actor = pipe->actor;
    report.kind_case = NODE_REPORT__KIND_OUTPUT;
    report.output = &output;
    for (size_t done = 0; *pipe->scheduler && done < length; done += output.text.len) {
        struct text packed = {0};
        output.text = (ProtobufCBinaryData){size_min(PIECE_BYTES, length - done), (uint8_t *)text + done};
        message_pack(&report, &packed);
        reliable_stream_send(*pipe->scheduler, &packed);
    }
}

static void send_buffered(struct output_pipe *pipe)
{
    size_t head = pipe->dropped ? HEAD_BYTES : pipe->buffered.length;
    send_text(pipe, pipe->buffered.data, head);
    if (pipe->dropped) {
        struct text notice = {0};
        text_printf(&notice,
                    "\n[troupe: %" PRIu64 " bytes were dropped here, while the scheduler was away]\n",
                    pipe->dropped);
        send_text(pipe, notice.data, notice.length);
        send_text(pipe, pipe->buffered.data + head, pipe->buffered.length - head);
        text_free(&notice);
    }
    text_free(&pipe->buffered);
    pipe->dropped = 0;
}

static bool is_up(const struct output_pipe *pipe)
{
    return *pipe->scheduler && reliable_stream_is_up(*pipe->scheduler);
}

static void take(struct output_pipe *pipe, const char *text, size_t length)
{
    struct text *buffered = &pipe->buffered;
    text_append(buffered, text, length);
    if (is_up(pipe)) {
        send_buffered(pipe);
    } else if (buffered->length > MAX_BUFFERED_BYTES) {
        pipe->dropped += buffered->length - HEAD_BYTES - TAIL_BYTES;
        memmove(buffered->data + HEAD_BYTES, buffered->data + buffered->length - TAIL_BYTES, TAIL_BYTES);
        text_truncate(buffered, HEAD_BYTES + TAIL_BYTES);
    }
}

static void stop_reading(struct output_pipe *pipe)
{
    watch_stop(pipe->watch);
    pipe->watch = NULL;
}

static size_t read_some(struct output_pipe *pipe)
{
    char buffer[PIECE_BYTES];
    ssize_t length = read(pipe->fd, buffer, sizeof buffer);
    if (length > 0) {
        take(pipe, buffer, (size_t)length);
    } else if (length == 0 || errno != EAGAIN) {
        stop_reading(pipe);
        close(pipe->fd);
        pipe->fd = -1;
    }
    return length > 0 ? (size_t)length : 0;
}

static bool is_congested(const struct output_pipe *pipe)
{
    return is_up(pipe) && reliable_stream_backlog(*pipe->scheduler) >= IN_FLIGHT_BYTES;
}

/* Each worker may send one piece whenever the backlog allows, so none is starved by another. */
static void forward(void *context)
{
    read_some(context);
    if (is_congested(context))
        stop_reading(context);
}

/* If the pipe cannot be watched now, the next heartbeat tries again. */
void output_pipe_resume(struct output_pipe *pipe)
{
    if (is_up(pipe))
        send_buffered(pipe);
    if (pipe->fd >= 0 && !pipe->watch && !is_congested(pipe))
        watch_start(pipe->loop, pipe->fd, forward, pipe, &pipe->watch, &(struct error){0});
}

/* Reads no more than the pipe holds, since a descendant may go on printing. */
void output_pipe_drain(struct output_pipe *pipe)
{
    int left = pipe->fd >= 0 ? fcntl(pipe->fd, F_GETPIPE_SZ) : 0;
    for (size_t length; left > 0 && (length = read_some(pipe)) > 0;)
        left -= (int)length;
    send_buffered(pipe);
}

void output_pipe_add_message(struct output_pipe *pipe, const struct text *message)
{
    take(pipe, message->data, message->length);
}

void output_pipe_close(struct output_pipe *pipe)
{
    stop_reading(pipe);
    if (pipe->fd >= 0)
        close(pipe->fd);
    pipe->fd = -1;
    text_free(&pipe->buffered);
}
