/* Clients that own actors keep a line open. When one stays away, what it owns is cancelled. */
#include "base/memory.h"
#include "scheduler/driver.h"

#include <stdlib.h>

struct owner {
    uint64_t id;
    size_t lines;
    int64_t deadline; /* by which it must have one */
};

struct owner_line {
    struct scheduler *scheduler;
    struct stream *stream;
    uint64_t id; /* 0 until its hello */
};

static struct owner *owner_of(struct scheduler *scheduler, uint64_t id)
{
    for (size_t i = 0; i < scheduler->owner_count; i++)
        if (scheduler->owners[i].id == id)
            return &scheduler->owners[i];

    struct owner *owner = APPEND(scheduler->owners, scheduler->owner_count);
    *owner = (struct owner){id, .deadline = scheduler->now + CORE_NODE_TIMEOUT_MS};
    return owner;
}

void owners_expect(struct scheduler *scheduler, uint64_t id)
{
    owner_of(scheduler, id);
}

void owners_tick(struct scheduler *scheduler)
{
    for (size_t i = scheduler->owner_count; i-- > 0;) {
        struct owner owner = scheduler->owners[i];
        if (owner.lines > 0 || scheduler->now < owner.deadline)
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
    struct owner_line *line = context;
    if (line->id || !((const Owner *)message)->id)
        return;
    line->id = ((const Owner *)message)->id;
    owner_of(line->scheduler, line->id)->lines++;
    stream_send(line->stream, &(Receipt)RECEIPT__INIT);
}

static void detach(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct owner_line *line = context;
    if (line->id) {
        struct owner *owner = owner_of(line->scheduler, line->id);
        owner->lines--;
        owner->deadline = line->scheduler->now + CORE_RECONNECT_MS;
    }
    free(line);
}

void accept_owner(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct owner_line *line = memory_new(1, sizeof *line);
    *line = (struct owner_line){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){.message = take_hello, .closed = detach}, line);
}
