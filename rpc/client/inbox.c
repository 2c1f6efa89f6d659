#include "rpc/client/inbox.h"

#include "base/memory.h"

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

void inbox_wait(struct inbox *inbox, uint64_t epoch, int64_t deadline)
{
    inbox->waiters++;
    loop_await(inbox->loop, has_news, &(struct waiter){inbox, epoch}, deadline);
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
