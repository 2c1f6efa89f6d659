/* What the actor host's files share. All of it needs the loop's lock, which is let go of while a method runs.
 */
#pragma once

#include "plugins/loader/plugin.h"
#include "rpc/client/library.h"
#include "rpc/transport/frames.h"
#include "rpc/transport/server.h"
#include "worker/actor/actor.h"

/* A client's stream. It outlives that while calls of its wait. */
struct caller {
    struct actor *actor;
    struct framer framer;
    size_t references;
};

struct invocation {
    struct invocation *next;
    struct caller *caller; /* NULL for the scheduler */
    uint64_t id;           /* the scheduler's */
    char *method;
    struct text argument;
};

struct actor {
    const struct actor_settings *settings;
    struct loop *loop;
    struct library library;
    struct plugin plugin;
    PluginSpec *spec; /* which holds the plugin's options */
    bool is_initialized, is_stopping;
    struct invocation *first, **last;
    struct server *server;
    int signals, outside_signal;
    struct timer dying;

    /* The call under way; these need no lock. */
    troupe_request request;
    struct call_result call_result;
    struct text result;
    enum status conclusion;

    /* outbox.c */
    struct reliable_stream *line; /* NULL once the scheduler has ended it */
    struct text batch;            /* records that wait for company */
    struct timer linger, heart;
    void (*watchdog)(void *self, ActorReport *heartbeat);
    uint64_t latest_call, reply_number, acknowledged;
    uint64_t progress; /* chunks of files sent */
    ActorReply *reply; /* the latest */
    uint64_t next_record, formed;
};

/* actor.c. Enqueueing takes the argument. */
void actor_enqueue(struct actor *actor, struct caller *caller, uint64_t id, const char *method,
                   struct text argument);
void actor_interrupt(struct actor *actor, const void *note, size_t size);
void actor_stop(struct actor *actor);

/* outbox.c: the line to the scheduler. Closing waits a while for what is left to arrive. */
void outbox_open(struct actor *actor);
void outbox_reply(struct actor *actor, const ActorReply *reply);
void outbox_close(struct actor *actor);

/* callers.c. Listening appends the address. */
enum status callers_listen(struct actor *actor, const ActorInit *init, struct text *address,
                           struct error *err);
void caller_reply(struct caller *caller, ProtobufCBinaryData data, bool has_failed);
void caller_release(struct caller *caller);
