/* What has arrived for a program that cannot be called back, as Python's cannot. All this needs the loop's
 * lock.
 *
 * Any of the program's threads may wait for it, and so turns the loop itself. While none does, a descriptor
 * tells one that is there for no other purpose. So a reply reaches the thread that wants it with no thread
 * between them. */
#pragma once

#include "base/text.h"
#include "rpc/transport/loop.h"

/* python/troupe/_remote/messenger.py has these numbers too. */
enum arrival_kind {
    ARRIVAL_MESSAGE, /* `source` is a link, here and in the next four, whose data says why */
    ARRIVAL_LINK_BROKEN,
    ARRIVAL_ACTOR_DIED, /* and it may start again */
    ARRIVAL_ACTOR_NOT_FOUND,
    ARRIVAL_ACTOR_GONE,
    ARRIVAL_STDOUT, /* `source` is a job, here and in the next two */
    ARRIVAL_STDERR,
    ARRIVAL_JOB_ENDED,
    ARRIVAL_STOP, /* this process should end */
};

struct arrival {
    enum arrival_kind kind;
    uint64_t source;
    struct text data;
};

struct arrivals {
    struct arrival *items;
    size_t count;
};

/* Zeroed but for the first two, it is empty. */
struct inbox {
    struct loop *loop;
    int unattended; /* an eventfd, borrowed; it is signalled when something arrives and nobody waits */

    struct arrivals arrivals;
    size_t waiters;
    uint64_t epoch;
    bool was_wait_short;
};

/* From a callback. The first takes `data`. */
void inbox_add(struct inbox *inbox, enum arrival_kind kind, uint64_t source, struct text data);
void inbox_add_copy(struct inbox *inbox, enum arrival_kind kind, uint64_t source, const void *data,
                    size_t size);

/* Until something is there, or the epoch is another, or the deadline. */
void inbox_wait(struct inbox *inbox, uint64_t epoch, int64_t deadline);
void inbox_set_epoch(struct inbox *inbox, uint64_t epoch);

/* The caller calls arrivals_free. */
struct arrivals inbox_take(struct inbox *inbox);
void arrivals_free(struct arrivals *arrivals);
