/* Carries reports from an actor's methods to its stream, which lives on the loop's thread, and sends
 * a heartbeat when there is nothing else. Records wait a moment for company: every message wakes
 * three processes, on cores that training wants. */
#pragma once

#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

#include <pthread.h>

struct outbox {
    struct loop *loop;
    struct timer timer;
    int64_t heartbeat_ms;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t taken;
    struct stream *stream; /* NULL once it has closed */
    struct text packed;    /* reports, joined into one */
    bool is_sealed;        /* nothing more may be joined, and it should leave at once */
};

/* Before the loop runs, or on its thread. */
void outbox_open(struct outbox *outbox, struct loop *loop, struct stream *stream, int64_t heartbeat_ms);
void outbox_free(struct outbox *outbox);

/* Any thread but the loop's. */
void outbox_put(struct outbox *outbox, const ActorReport *report);

/* The loop's thread. */
void outbox_drained(struct outbox *outbox);
void outbox_finish(struct outbox *outbox); /* sends what is left, and ends our side of the stream */
void outbox_closed(struct outbox *outbox);
