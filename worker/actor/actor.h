/* An actor is a process with a table of methods. They run one at a time, in order, on the thread that calls
 * actor_serve, while another keeps the line to the scheduler alive. Calls come over that line, or straight
 * from clients. */
#pragma once

#include "rpc/client/client.h"

#include <troupe/actor.h>

struct actor;

struct actor_settings {
    struct contact contact;
    const troupe_plugin *class; /* unless its first call is a Birth, which names a plugin */
    uint32_t job, worker;
    int64_t heartbeat_ms;
};

/* Serves until its node sends SIGTERM, or the scheduler disowns it. */
enum status actor_serve(const struct actor_settings *settings, struct error *err);

/* The rest is for classes that are part of troupe. */

struct actor *actor_of(troupe_request *request);
uint32_t actor_worker(const struct actor *actor); /* no other of its job ever has this number */

/* What a method returns, so that the scheduler learns which kind of failure it was. */
troupe_status actor_conclude(troupe_request *request, enum status status, const struct error *err);

/* `watchdog` runs before each heartbeat, on the other thread, and may fill it in. */
void actor_set_watchdog(struct actor *actor, void (*watchdog)(void *self, ActorReport *heartbeat));

/* Any thread may call these. What they send arrives in order, and waits in memory while the scheduler is
 * away. */
void actor_publish(struct actor *actor, Record *record);
void actor_report(struct actor *actor, const ActorReport *report);
void actor_send_file(struct actor *actor, const FileChunk *whole); /* of any size */

/* Returns false, having sent nothing, if the scheduler is away and too much is waiting for it. */
bool actor_offer_file(struct actor *actor, const char *name, ProtobufCBinaryData bytes);

/* Waits until the scheduler has all that was sent. An actor that is being stopped does not wait. */
enum status actor_flush(struct actor *actor, struct error *err);

/* Every Record.number below it is kept. It is 0 until the scheduler has heard of that generation, which may
 * be a rollback. */
uint64_t actor_acknowledged(struct actor *actor, uint64_t generation);

/* Copies one of its job's checkpoints from the scheduler. */
enum status actor_download_checkpoint(struct actor *actor, const char *name, const char *destination,
                                      struct error *err);
