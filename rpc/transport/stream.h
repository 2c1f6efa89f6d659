/* One call, seen from either end, as a stream of protobuf messages each way. A unary call is a stream
 * with one message each way. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

/* gRPC refuses messages over 4 MiB and is slow well before that, so bulk data goes in chunks. */
enum { STREAM_CHUNK_BYTES = 1 << 20 };

struct stream;

/* Each may be NULL. None is ever called from within a stream_ function. */
struct stream_handler {
    /* The message is borrowed for the call. */
    void (*message)(void *context, const void *message);

    /* The peer has no more to send. */
    void (*exhausted)(void *context);

    /* Everything sent so far has left. */
    void (*drained)(void *context);

    /* Comes last, and once; the stream is gone when it returns. A client learns the server's status,
     * or STATUS_BROKEN if there was no answer. A server learns only whether its own was sent. */
    void (*closed)(void *context, enum status status, const char *why);
};

void stream_handle(struct stream *stream, const struct stream_handler *handler, void *context);

/* Whom a call's token stands for. The server's own token has a zeroed one, and the server's user gives the
 * numbers their meanings. */
struct principal {
    unsigned roles; /* a bit for each; with none it is not restricted */
    uint32_t owner, job;
};

/* On a server. */
struct principal stream_principal(const struct stream *stream);

/* From `message`: the caller now owns that message, and calls message_free. */
void *stream_keep_message(struct stream *stream);

/* From `message` or `exhausted`: until stream_resume, nothing more is read, so flow control holds the peer
 * back. `closed` waits too, so the stream and its handler's context outlast any work that is done meanwhile.
 * Resuming a stream that is not paused does nothing. */
void stream_pause(struct stream *stream);
void stream_resume(struct stream *stream);
bool stream_is_paused(const struct stream *stream);

/* These queue without limit: a sender of bulk data waits for `drained`. */
void stream_send(struct stream *stream, const void *message);
void stream_send_packed(struct stream *stream, const struct text *packed);
size_t stream_backlog(const struct stream *stream); /* in messages */

/* After what is queued, a server ends the call with this status. A client only says that it has no
 * more to send. Later messages are dropped. */
void stream_finish(struct stream *stream, enum status status, const char *why);

/* Ends the call at once. No handler is called again. */
void stream_abandon(struct stream *stream);
