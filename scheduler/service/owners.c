#include "scheduler/service/owners.h"

#include "base/memory.h"
#include "scheduler/driver/decide.h"
#include "scheduler/state/job.h"
#include "scheduler/state/owner.h"

#include <stdlib.h>

struct owner_call {
    struct scheduler *scheduler;
    struct stream *stream;
    uint64_t id; /* 0 until its hello */
};

void owners_tick(struct scheduler *scheduler)
{
    for (size_t i = scheduler->owner_count; i-- > 0;) {
        struct owner owner = scheduler->owners[i];
        if (owner.streams > 0 || scheduler->now < owner.deadline)
            continue;

        scheduler->owners[i] = scheduler->owners[--scheduler->owner_count];
        for (uint32_t id = (uint32_t)scheduler->job_capacity; id-- > scheduler->core.first_job;)
            if (scheduler->jobs[id] && scheduler->jobs[id]->submission->owner == owner.id)
                scheduler_decide(scheduler,
                                 (struct event){EVENT_JOB_CANCELLED, .job = id, .text = "its owner is gone",
                                                .number = CORE_FAILURE_GRACE_MS});
    }
}

static void take_hello(void *context, const void *message)
{
    struct owner_call *call = context;
    if (call->id || !((const Owner *)message)->id)
        return;
    call->id = ((const Owner *)message)->id;
    owner_get(call->scheduler, call->id)->streams++;
    stream_send(call->stream, &(Receipt)RECEIPT__INIT);
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct owner_call *call = context;
    if (call->id) {
        struct owner *owner = owner_get(call->scheduler, call->id);
        owner->streams--;
        owner->deadline = call->scheduler->now + CORE_RECONNECT_MS;
    }
    free(call);
}

void accept_owner(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct owner_call *call = memory_new(1, sizeof *call);
    *call = (struct owner_call){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_hello, .closed = detach}, call);
}
