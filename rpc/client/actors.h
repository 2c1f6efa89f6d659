/* Calls to actors. Each actor has one stream, on which calls go out and replies come back in order. All this
 * needs the loop's lock. */
#pragma once

#include "rpc/client/client.h"

#include <troupe/cluster.h>

struct troupe_future {
    troupe_future *next;          /* in its actor's queue of pending calls */
    troupe_future *older, **link; /* in the list of all futures */
    bool is_done, has_failed, is_released;
    struct text data; /* the result, or the reason */
};

/* A client's proxies, one for each actor that it has called. Zeroed but for `client`, it is empty. */
struct proxy_table {
    struct client *client;
    struct proxy **proxies; /* by id, ascending */
    size_t count;
    troupe_future *futures;
};

troupe_future *proxy_table_call(struct proxy_table *proxy_table, troupe_id actor, const char *method,
                                const void *argument, size_t size);
void proxy_table_interrupt(struct proxy_table *proxy_table, troupe_id actor, const void *note, size_t size);
void future_release(troupe_future *future);

/* Frees every future too. */
void proxy_table_free(struct proxy_table *proxy_table);
