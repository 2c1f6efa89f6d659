/* An actor is a process that takes calls, one at a time and in order, on the thread that opened it. Another
 * thread keeps its stream to the scheduler alive. Calls come over that stream, or straight from clients. */
#pragma once

#include "rpc/client/client.h"

struct actor;

struct actor_settings {
    struct contact contact;
    uint32_t job, worker;
    int64_t heartbeat_ms;

    /* The process is a user's program. Then anyone's SIGTERM stops the actor, SIGUSR1 is a warning, and other
     * signals are left alone. */
    bool is_in_program;
};

/* Borrowed until the reply, or the next call. */
struct actor_call {
    uint64_t id;        /* the scheduler's */
    const char *method; /* empty for an ActorInit */
    const void *argument;
    size_t size;
};

/* Borrows `settings`. On success the caller owns *out. */
enum status actor_open(const struct actor_settings *settings, struct actor **out, struct error *err);

/* Waits a while for what has been sent to arrive. Accepts NULL. */
void actor_close(struct actor *actor);

/* Waits for a call. Returns false once its node has sent SIGTERM, or the scheduler has disowned it. A call
 * that has had no reply by then never gets one. */
bool actor_next_call(struct actor *actor, struct actor_call *out);

/* Waits until actor_next_call would return at once, or the scheduler is away. Returns true in the second
 * case. */
bool actor_await_outage(struct actor *actor);

/* Takes up again a call of the scheduler's that has had its reply, so that it can have another. */
void actor_resume_call(struct actor *actor, uint64_t id);

/* Sends `result`, which may be NULL, and for a failure the message in `err`. */
void actor_reply(struct actor *actor, enum status status, const struct text *result, const struct error *err);

/* These run on the other thread, and may not call back. Either may be NULL. */
struct actor_handlers {
    void *context;
    void (*interrupt)(void *context, const void *note, size_t size); /* with no note, the actor is stopping */
    void (*heartbeat)(void *context, ActorReport *report, bool is_cut_off); /* before each, to fill it in */
};

/* Once it returns, the earlier ones are not running. */
void actor_set_handlers(struct actor *actor, struct actor_handlers handlers);

/* In a program: whether SIGUSR1 has come since the latest call. */
bool actor_take_warning(struct actor *actor);

/* Whether the scheduler is away, and may come back. Any thread but a handler's. */
bool actor_is_cut_off(struct actor *actor);

/* Whether it is a private one, without which the actor does not go on. */
bool actor_has_private_scheduler(const struct actor *actor);

/* Its client of the cluster, which has its loop. Borrowed. */
struct library *actor_library(struct actor *actor);

uint32_t actor_worker(const struct actor *actor); /* no other of its job ever has this number */

/* Any thread may call these. What they send arrives in order, and waits in memory while the scheduler is
 * away. Once too much is waiting, the first and the last wait too. */
void actor_publish(struct actor *actor, Record *record);
void actor_report(struct actor *actor, const ActorReport *report);
void actor_send_file(struct actor *actor, const FileChunk *whole); /* of any size */

/* Gives up, and returns false, if the scheduler is away. */
bool actor_offer_file(struct actor *actor, const FileChunk *whole);

/* Waits until the scheduler has all that was sent. An actor that is being stopped does not wait. */
enum status actor_flush(struct actor *actor, struct error *err);

/* Every Record.number below it is kept. It is 0 until the scheduler has heard of that generation, which may
 * be a rollback. */
uint64_t actor_acknowledged(struct actor *actor, uint64_t generation);

/* Copies one of its job's checkpoints from the scheduler. */
enum status actor_download_checkpoint(struct actor *actor, const char *name, const char *destination,
                                      struct error *err);
