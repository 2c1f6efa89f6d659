/* Where calls, interrupts and the order to stop arrive, from the scheduler and from clients alike. */
#include "base/memory.h"
#include "worker/actor/host.h"

#include <stdlib.h>

void actor_enqueue(struct actor *actor, struct caller *caller, uint64_t id, const char *method,
                   struct text argument)
{
    struct queued_call *call = *actor->last = memory_new(1, sizeof *call);
    *call = (struct queued_call){NULL, caller, id, string_copy(method), argument};
    actor->last = &call->next;
    if (caller)
        caller->references++;
}

void caller_release(struct caller *caller)
{
    if (--caller->references == 0)
        free(caller);
}

void actor_dequeue(struct actor *actor)
{
    struct queued_call *call = actor->first;
    actor->first = call->next;
    actor->last = actor->first ? actor->last : &actor->first;
    actor->is_first_taken = false;
    if (call->caller)
        caller_release(call->caller);
    free(call->method);
    text_free(&call->argument);
    free(call);
}

void actor_interrupt(struct actor *actor, const void *note, size_t size)
{
    if (actor->handlers.interrupt)
        actor->handlers.interrupt(actor->handlers.context, note, size);
}

void actor_stop(struct actor *actor)
{
    if (!actor->is_stopping)
        actor_interrupt(actor, NULL, 0);
    actor->is_stopping = actor->library.client.is_abandoned = true;
}
