/* worker/actor/actor.h over a socket to the test, which plays the scheduler. Linked before the real one, it
 * takes its place. */
#pragma once

#include "worker/actor/actor.h"

/* The socket carries ActorOrders in and ActorReports out, a packet each. Its closing stops the actor. */
struct actor *fake_actor_open(int socket);
void fake_actor_close(struct actor *actor);

/* Sends the test a note, and waits for the interrupt that it answers with. */
void fake_actor_ask(struct actor *actor, const char *note);

/* For both ends. Receiving returns NULL once the other has gone. */
void packet_send(int socket, const void *message);
void *packet_receive(int socket, const ProtobufCMessageDescriptor *descriptor);
