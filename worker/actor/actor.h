/* An actor is a process with a table of methods. They run one at a time, in order, on the thread that
 * calls actor_serve, while another thread keeps the line to the scheduler alive. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/contact.h"

struct actor;

struct actor_method {
    const char *name; /* NULL ends a list */
    const ProtobufCMessageDescriptor *argument;

    /* The argument is borrowed for the call. Appends a packed message to `result`, or nothing. */
    enum status (*run)(void *self, const void *argument, struct text *result, struct error *err);
};

struct actor_class {
    const char *name;
    const struct actor_method *methods;
    void *(*create)(struct actor *actor);
    void (*destroy)(void *self);

    /* The actor is being stopped: a running method should return soon. Called on the other thread. */
    void (*interrupt)(void *self);
};

struct actor_settings {
    struct contact contact;
    const struct actor_class *class;
    uint32_t job, worker;
    int64_t heartbeat_ms;
};

/* Serves until its node sends SIGTERM or the scheduler is gone. */
enum status actor_serve(const struct actor_settings *settings, struct error *err);

/* For methods. What they send arrives in order, before their reply. Both wait while the scheduler
 * lags far behind, and do nothing once it is gone. */
void actor_publish(struct actor *actor, Record *record); /* sets its time */
void actor_send_chunk(struct actor *actor, FileChunk *chunk);
