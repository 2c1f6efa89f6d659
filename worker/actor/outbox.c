#include "worker/actor/outbox.h"

#include "rpc/proto/message.h"

enum { LINGER_MS = 50, MOST_BATCH_BYTES = 256 << 10 };

static void send_packed(struct outbox *outbox)
{
    stream_send_packed(outbox->stream, &outbox->packed);
    text_truncate(&outbox->packed, 0);
    outbox->is_sealed = false;
    pthread_cond_signal(&outbox->taken);
}

static void flush(void *context)
{
    struct outbox *outbox = context;
    pthread_mutex_lock(&outbox->lock);
    if (outbox->stream && stream_backlog(outbox->stream) == 0) /* or else outbox_drained follows */
        send_packed(outbox);
    pthread_mutex_unlock(&outbox->lock);
    timer_start(outbox->loop, &outbox->timer, outbox->heartbeat_ms, flush, outbox);
}

static void flush_soon(void *context)
{
    struct outbox *outbox = context;
    int64_t delay = LINGER_MS < outbox->heartbeat_ms ? LINGER_MS : outbox->heartbeat_ms;
    timer_start(outbox->loop, &outbox->timer, delay, flush, outbox);
}

void outbox_open(struct outbox *outbox, struct loop *loop, struct stream *stream, int64_t heartbeat_ms)
{
    *outbox = (struct outbox){.loop = loop, .stream = stream, .heartbeat_ms = heartbeat_ms};
    pthread_mutex_init(&outbox->lock, NULL);
    pthread_cond_init(&outbox->taken, NULL);
    timer_start(loop, &outbox->timer, heartbeat_ms, flush, outbox);
}

void outbox_free(struct outbox *outbox)
{
    pthread_cond_destroy(&outbox->taken);
    pthread_mutex_destroy(&outbox->lock);
    text_free(&outbox->packed);
}

void outbox_put(struct outbox *outbox, const ActorReport *report)
{
    pthread_mutex_lock(&outbox->lock);
    while (outbox->stream && outbox->is_sealed)
        pthread_cond_wait(&outbox->taken, &outbox->lock);

    if (outbox->stream) {
        bool was_empty = outbox->packed.length == 0;
        message_pack(report, &outbox->packed);
        outbox->is_sealed =
            report->kind_case != ACTOR_REPORT__KIND__NOT_SET || outbox->packed.length >= MOST_BATCH_BYTES;
        if (outbox->is_sealed || was_empty)
            loop_post(outbox->loop, outbox->is_sealed ? flush : flush_soon, outbox);
    }
    pthread_mutex_unlock(&outbox->lock);
}

void outbox_drained(struct outbox *outbox)
{
    pthread_mutex_lock(&outbox->lock);
    if (outbox->is_sealed)
        send_packed(outbox);
    else if (outbox->packed.length > 0)
        flush_soon(outbox);
    pthread_mutex_unlock(&outbox->lock);
}

void outbox_finish(struct outbox *outbox)
{
    pthread_mutex_lock(&outbox->lock);
    if (outbox->stream) {
        send_packed(outbox);
        stream_finish(outbox->stream, STATUS_OK, "");
    }
    pthread_mutex_unlock(&outbox->lock);
}

void outbox_closed(struct outbox *outbox)
{
    pthread_mutex_lock(&outbox->lock);
    outbox->stream = NULL;
    pthread_cond_signal(&outbox->taken);
    pthread_mutex_unlock(&outbox->lock);
}
