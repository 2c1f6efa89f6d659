#include "worker/node/output_pipe.h"

#include "base/clock.h"
#include "base/numbers.h"
#include "rpc/job/secrets.h"
#include "rpc/proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    PIECE_BYTES = 64 << 10,    /* a pipe's usual capacity */
    IN_FLIGHT_BYTES = 4 << 20, /* of the whole node */
    MAX_BUFFERED_BYTES = 12 << 20,
    HEAD_BYTES = 2 << 20,
    TAIL_BYTES = 5 << 20, /* so the notice of what was dropped is within what a full log keeps */
    SHARED_TIME_US = 1000,
};

static void send_text(const struct output_pipe *pipe, const char *text, size_t length, int64_t time)
{
    Output output = OUTPUT__INIT;
    output.time = time;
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

static void send_notice(const struct output_pipe *pipe, int64_t time)
{
    struct text notice = {0};
    text_printf(&notice, "\n[troupe: %" PRIu64 " bytes were dropped here, while the scheduler was away]\n",
                pipe->dropped);
    send_text(pipe, notice.data, notice.length, time);
    text_free(&notice);
}

static void send_buffered(struct output_pipe *pipe)
{
    for (size_t i = 0, begin = 0; i < pipe->piece_count; begin = pipe->pieces[i++].end) {
        send_text(pipe, pipe->buffered.data + begin, pipe->pieces[i].end - begin, pipe->pieces[i].time);
        if (pipe->dropped && pipe->pieces[i].end == HEAD_BYTES)
            send_notice(pipe, pipe->pieces[i].time);
    }
    text_free(&pipe->buffered);
    pipe->piece_count = pipe->dropped = 0;
}

static bool is_up(const struct output_pipe *pipe)
{
    return *pipe->scheduler && reliable_stream_is_up(*pipe->scheduler);
}

/* One piece then ends where the head does. */
static void drop_middle(struct output_pipe *pipe)
{
    struct text *buffered = &pipe->buffered;
    size_t gap = buffered->length - HEAD_BYTES - TAIL_BYTES, kept = 0, count = pipe->piece_count;
    memmove(buffered->data + HEAD_BYTES, buffered->data + HEAD_BYTES + gap, TAIL_BYTES);
    text_truncate(buffered, HEAD_BYTES + TAIL_BYTES);
    pipe->dropped += gap;

    while (pipe->pieces[kept].end < HEAD_BYTES)
        kept++;
    pipe->pieces[kept].end = HEAD_BYTES;
    for (size_t i = ++kept; i < count; i++)
        if (pipe->pieces[i].end > HEAD_BYTES + gap)
            pipe->pieces[kept++] = (struct output_piece){pipe->pieces[i].end - gap, pipe->pieces[i].time};
    pipe->piece_count = kept;
}

/* Notes the time of what has just been added to the buffer. Quick writes share one, to save room. */
static void add_piece(struct output_pipe *pipe)
{
    int64_t now = clock_unix_microseconds();
    const struct output_piece *last = pipe->piece_count > 0 ? &pipe->pieces[pipe->piece_count - 1] : NULL;
    size_t begin = pipe->piece_count > 1 ? last[-1].end : 0;
    if (!last || now - last->time > SHARED_TIME_US || last->end - begin >= PIECE_BYTES)
        APPEND(pipe->pieces, pipe->piece_count)->time = now;
    pipe->pieces[pipe->piece_count - 1].end = pipe->buffered.length;
}

static void take(struct output_pipe *pipe, const char *text, size_t length, bool is_last)
{
    size_t before = pipe->buffered.length;
    text_append(&pipe->held_back, text, length);
    text_consume(&pipe->held_back, secrets_mask(pipe->secrets, pipe->held_back.data, pipe->held_back.length,
                                                is_last, &pipe->buffered));
    if (pipe->buffered.length > before)
        add_piece(pipe);

    if (is_up(pipe))
        send_buffered(pipe);
    else if (pipe->buffered.length > MAX_BUFFERED_BYTES)
        drop_middle(pipe);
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
        take(pipe, buffer, (size_t)length, false);
    } else if (length == 0 || errno != EAGAIN) {
        take(pipe, "", 0, true);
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
    struct text held_back = pipe->held_back; /* the rest of which may yet come */
    pipe->held_back = (struct text){0};
    take(pipe, message->data, message->length, true);
    text_free(&pipe->held_back);
    pipe->held_back = held_back;
}

void output_pipe_finish(struct output_pipe *pipe)
{
    output_pipe_drain(pipe);
    take(pipe, "", 0, true);
    send_buffered(pipe);
    output_pipe_close(pipe);
}

void output_pipe_close(struct output_pipe *pipe)
{
    stop_reading(pipe);
    if (pipe->fd >= 0)
        close(pipe->fd);
    pipe->fd = -1;
    text_free(&pipe->held_back);
    text_free(&pipe->buffered);
    free(pipe->pieces);
    pipe->pieces = NULL;
    pipe->piece_count = 0;
}
