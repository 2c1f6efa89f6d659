#include "rpc/transport/frames.h"

#include "base/numbers.h"
#include "rpc/proto/message.h"

#include <stdlib.h>

enum { MAX_BATCH_BYTES = 64 << 10 };

void framer_flush(struct framer *framer)
{
    for (size_t i = 0; i < framer->count; i++) {
        stream_send_packed(framer->stream, &framer->messages[i]);
        text_free(&framer->messages[i]);
    }
    framer->count = 0;
}

void framer_send(struct framer *framer, Frame frame)
{
    Frames one = FRAMES__INIT;
    one.frames = (Frame *[]){&frame};
    one.n_frames = 1;

    for (size_t left = frame.data.len;; frame.data.data += frame.data.len) {
        frame.data.len = size_min(left, STREAM_CHUNK_BYTES);
        left -= frame.data.len;
        frame.is_partial = left > 0;
        if (framer->count == 0 || framer->messages[framer->count - 1].length >= MAX_BATCH_BYTES)
            (void)APPEND(framer->messages, framer->count);
        message_pack(&one, &framer->messages[framer->count - 1]);

        if (framer->stream && (framer->count > 1 || stream_backlog(framer->stream) == 0))
            framer_flush(framer);
        if (left == 0)
            return;
    }
}

bool framer_take(struct framer *framer, const Frame *frame, struct text *data)
{
    if (frame->data.len > 0)
        text_append(&framer->incoming, frame->data.data, frame->data.len);
    if (frame->is_partial)
        return false;

    *data = framer->incoming;
    framer->incoming = (struct text){0};
    return true;
}

void framer_free(struct framer *framer)
{
    for (size_t i = 0; i < framer->count; i++)
        text_free(&framer->messages[i]);
    free(framer->messages);
    text_free(&framer->incoming);
    *framer = (struct framer){0};
}
