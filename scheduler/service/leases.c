#include "scheduler/service/leases.h"

#include "base/memory.h"
#include "scheduler/driver/decide.h"
#include "scheduler/state/job.h"
#include "scheduler/state/lease.h"

#include <stdlib.h>

struct lease_call {
    struct scheduler *scheduler;
    struct stream *stream;
    uint64_t id; /* 0 until its hello */
};

void leases_tick(struct scheduler *scheduler)
{
    for (size_t i = scheduler->lease_count; i-- > 0;) {
        struct lease lease = scheduler->leases[i];
        if (lease.streams > 0 || scheduler->now < lease.deadline)
            continue;

        scheduler->leases[i] = scheduler->leases[--scheduler->lease_count];
        for (uint32_t id = (uint32_t)scheduler->job_capacity; id-- > scheduler->core.first_job;)
            if (scheduler->jobs[id] && scheduler->jobs[id]->submission->lease == lease.id)
                scheduler_decide(scheduler, (struct event){EVENT_JOB_CANCELLED, .job = id,
                                                           .text = "the program that started it is gone",
                                                           .number = CORE_FAILURE_GRACE_MS});
    }
}

static void take_hello(void *context, const void *message)
{
    struct lease_call *call = context;
    if (call->id || !((const LeaseHello *)message)->id)
        return;
    call->id = ((const LeaseHello *)message)->id;
    lease_get(call->scheduler, call->id)->streams++;
    stream_send(call->stream, &(Receipt)RECEIPT__INIT);
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct lease_call *call = context;
    if (call->id) {
        struct lease *lease = lease_get(call->scheduler, call->id);
        lease->streams--;
        lease->deadline = call->scheduler->now + CORE_RECONNECT_MS;
    }
    free(call);
}

void accept_lease(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct lease_call *call = memory_new(1, sizeof *call);
    *call = (struct lease_call){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_hello, .closed = detach}, call);
}
