/* The executor is the actor that runs the built-in loop. rpc/proto/executor.proto describes its calls. */
#pragma once

#include "worker/actor/actor.h"

/* `prepare` is the actor's first call. Returns once the actor is stopping. */
void executor_serve(struct actor *actor, const struct actor_call *prepare);
