/* Calls to actors. Each actor has one stream, on which calls go out and replies come back in order. All this
 * needs the loop's lock. */
#pragma once

#include "rpc/client/client.h"

#include <troupe/cluster.h>

struct troupe_future {
    troupe_future *next;          /* among its actor's that are not done */
    troupe_future *older, **link; /* among all */
    bool is_done, has_failed, is_released;
    struct text data; /* the result, or the reason */
};

/* Zeroed but for `client`, it knows no actor. */
struct directory {
    struct client *client;
    struct proxy **proxies; /* by id, ascending */
    size_t count;
    troupe_future *futures;
};

troupe_future *directory_call(struct directory *directory, troupe_id actor, const char *method,
                              const void *argument, size_t size);
void directory_interrupt(struct directory *directory, troupe_id actor, const void *note, size_t size);
void future_release(troupe_future *future);

/* With every future. */
void directory_free(struct directory *directory);
