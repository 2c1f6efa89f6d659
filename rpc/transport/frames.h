/* Calls to an actor, or its replies, as frames on a stream. Those that are sent while the stream is busy
 * leave together, which is what makes pipelined calls cheap. */
#pragma once

#include "rpc/proto/actor.pb-c.h"
#include "rpc/transport/stream.h"

#define FRAMES_MAX_BYTES ((size_t)1 << 30) /* of one argument or result */

/* A zeroed one is ready, and keeps what is sent until it has a stream. */
struct framer {
    struct stream *stream;
    struct text *messages; /* not yet given to the stream; the last may still grow */
    size_t count;
    struct text incoming;
};

/* `frame` has all the data. */
void framer_send(struct framer *framer, Frame frame);

/* When the stream has drained, or has just been set. */
void framer_flush(struct framer *framer);

/* Returns whether the frame was the last of its data, which then goes to *data for the caller to free. */
bool framer_take(struct framer *framer, const Frame *frame, struct text *data);

/* Leaves it zeroed. */
void framer_free(struct framer *framer);
