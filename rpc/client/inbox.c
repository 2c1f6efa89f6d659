#include "rpc/client/inbox.h"

#include "base/clock.h"
#include "base/memory.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>

void inbox_add(struct inbox *inbox, enum arrival_kind kind, uint64_t source, struct text data)
{
    if (inbox->arrivals.count == 0 && inbox->waiters == 0)
        eventfd_write(inbox->unattended, 1);
    *APPEND(inbox->arrivals.items, inbox->arrivals.count) = (struct arrival){kind, source, data};
}

void inbox_add_copy(struct inbox *inbox, enum arrival_kind kind, uint64_t source, const void *data,
                    size_t size)
{
    struct text copy = {0};
    text_append(&copy, data, size);
    inbox_add(inbox, kind, source, copy);
}

struct waiter {
    const struct inbox *inbox;
    uint64_t epoch;
};

static bool has_news(void *context)
{
    const struct waiter *waiter = context;
    return waiter->inbox->arrivals.count > 0 || waiter->inbox->epoch != waiter->epoch;
}

/* Waking a thread can take longer than a short call does. So after a short wait, the next begins by polling.
 */
void inbox_wait(struct inbox *inbox, uint64_t epoch, int64_t deadline)
{
    enum { POLL_NS = 200000, SHORT_WAIT_NS = 400000 };
    struct waiter waiter = {inbox, epoch};
    int64_t began = clock_nanoseconds();
    inbox->waiters++;
    while (inbox->was_wait_short && inbox->waiters == 1 && !loop_await(inbox->loop, has_news, &waiter, 0) &&
           clock_nanoseconds() - began < POLL_NS)
        sched_yield();
    loop_await(inbox->loop, has_news, &waiter, deadline);
    inbox->was_wait_short = clock_nanoseconds() - began < SHORT_WAIT_NS;
    inbox->waiters--;
}

void inbox_set_epoch(struct inbox *inbox, uint64_t epoch)
{
    inbox->epoch = epoch;
    loop_notify(inbox->loop);
}

struct arrivals inbox_take(struct inbox *inbox)
{
    struct arrivals taken = inbox->arrivals;
    inbox->arrivals = (struct arrivals){0};
    return taken;
}

void arrivals_free(struct arrivals *arrivals)
{
    for (size_t i = 0; i < arrivals->count; i++)
        text_free(&arrivals->items[i].data);
    free(arrivals->items);
    *arrivals = (struct arrivals){0};
}
