/* What the actor host's files share. All of it needs the loop's lock. */
#pragma once

#include "rpc/client/library.h"
#include "rpc/transport/frames.h"
#include "rpc/transport/server.h"
#include "worker/actor/activity.h"
#include "worker/actor/actor.h"

#include <stdatomic.h>

/* A client's stream. The struct outlives the stream while calls from it are queued. */
struct caller {
    struct actor *actor;
    struct framer framer;
    size_t references;
};

struct queued_call {
    struct queued_call *next;
    struct caller *caller; /* NULL for the scheduler */
    uint64_t id;           /* the scheduler's */
    char *method;
    struct text argument;
};

struct actor {
    const struct actor_settings *settings;
    struct loop *loop;
    struct library library;
    struct server *server;
    struct actor_handlers handlers;
    bool is_stopping;
    atomic_bool is_warned; /* needs no lock */
    int signals, outside_signal;
    struct timer signal_timer;

    /* call_queue.c */
    struct queued_call *first, **last;
    bool is_first_taken;  /* by actor_next_call */
    pid_t calling_thread; /* that took it */

    /* reports.c */
    struct reliable_stream *stream; /* NULL once the scheduler has ended it */
    struct text batch;              /* records that are yet to be sent */
    struct timer batch_timer, heartbeat_timer;
    uint64_t latest_call, reply_number, acknowledged;
    uint64_t progress;  /* chunks of files sent */
    int64_t unanswered; /* heartbeats, since the scheduler last sent anything */
    struct activity_meter meter;
    ActorReply *reply; /* the latest */
    uint64_t next_record, formed;
};

/* call_queue.c: what arrives. Enqueueing takes the argument. */
void actor_enqueue(struct actor *actor, struct caller *caller, uint64_t id, const char *method,
                   struct text argument);
void actor_dequeue(struct actor *actor);
void actor_interrupt(struct actor *actor, const void *note, size_t size);
void actor_stop(struct actor *actor);
void caller_release(struct caller *caller);

/* reports.c: the stream to the scheduler. Closing waits a while for what is left to arrive. */
void reports_open(struct actor *actor);
void reports_reply(struct actor *actor, const ActorReply *reply);
bool reports_are_cut_off(const struct actor *actor);
void reports_close(struct actor *actor);

/* callers.c. Listening appends the address. */
enum status callers_listen(struct actor *actor, const ActorInit *init, struct text *address,
                           struct error *err);
void caller_reply(struct caller *caller, ProtobufCBinaryData data, bool has_failed);
