/* An actor whose calls go to the methods of a plugin, as <troupe/actor.h> describes. */
#pragma once

#include "worker/actor/actor.h"

/* `init` is the actor's first call, an ActorInit. Returns once the actor is stopping. */
void methods_serve(struct actor *actor, const struct actor_call *init);
