#include "rpc/client/actors.h"

#include "rpc/client/actor_link.h"
#include "rpc/proto/message.h"

#include <stdlib.h>

struct proxy {
    struct actor_link link;
    troupe_future *first, **last;
};

static void future_destroy(troupe_future *future)
{
    *future->link = future->older;
    if (future->older)
        future->older->link = future->link;
    text_free(&future->data);
    free(future);
}

void future_release(troupe_future *future)
{
    future->is_released = true;
    if (future->is_done)
        future_destroy(future);
}

/* Takes `data`. */
static void complete_oldest(struct actor_link *link, struct text data, bool has_failed)
{
    struct proxy *proxy = CONTAINER_OF(link, struct proxy, link);
    troupe_future *future = proxy->first;
    if (!future) {
        text_free(&data);
        return;
    }

    proxy->first = future->next;
    proxy->last = proxy->first ? proxy->last : &proxy->first;
    link->pending--;
    future->is_done = true;
    future->has_failed = has_failed;
    future->data = data;
    if (future->is_released)
        future_destroy(future);
}

static void fail_calls(struct actor_link *link, size_t count, enum actor_failure failure, const char *why)
{
    for (; count > 0; count--) {
        struct text reason = {0};
        text_printf(&reason, "actor %u %s: %s", link->job, actor_failure_name(failure), why);
        complete_oldest(link, reason, true);
    }
}

static struct proxy *proxy_of(struct proxy_table *proxy_table, troupe_id id)
{
    size_t at = 0;
    for (size_t end = proxy_table->count; at < end;) {
        size_t middle = at + (end - at) / 2;
        if (proxy_table->proxies[middle]->link.job < id)
            at = middle + 1;
        else
            end = middle;
    }
    if (at < proxy_table->count && proxy_table->proxies[at]->link.job == id)
        return proxy_table->proxies[at];

    static const struct actor_link_handler handler = {complete_oldest, fail_calls};
    struct proxy *proxy = memory_new(1, sizeof *proxy);
    *proxy = (struct proxy){{proxy_table->client, id, .handler = &handler}, .last = &proxy->first};
    (void)APPEND(proxy_table->proxies, proxy_table->count);
    for (size_t i = proxy_table->count - 1; i > at; i--)
        proxy_table->proxies[i] = proxy_table->proxies[i - 1];
    return proxy_table->proxies[at] = proxy;
}

static void send_frame(struct proxy *proxy, const char *method, const void *data, size_t size)
{
    Frame frame = FRAME__INIT;
    frame.is_interrupt = !method;
    frame.method = method ? (char *)method : frame.method;
    frame.data = (ProtobufCBinaryData){size, (uint8_t *)data};
    actor_link_send(&proxy->link, frame);
}

troupe_future *proxy_table_call(struct proxy_table *proxy_table, troupe_id actor, const char *method,
                                const void *argument, size_t size)
{
    troupe_future *future = memory_new(1, sizeof *future);
    future->link = &proxy_table->futures;
    future->older = proxy_table->futures;
    if (future->older)
        future->older->link = &future->older;
    proxy_table->futures = future;

    if (!method || size > FRAMES_MAX_BYTES) {
        future->is_done = future->has_failed = true;
        text_printf(&future->data, "a call needs a method's name, and an argument of at most %s",
                    format_bytes(FRAMES_MAX_BYTES).string);
        return future;
    }

    struct proxy *proxy = proxy_of(proxy_table, actor);
    *proxy->last = future;
    proxy->last = &future->next;
    proxy->link.pending++;
    send_frame(proxy, method, argument, size);
    return future;
}

void proxy_table_interrupt(struct proxy_table *proxy_table, troupe_id actor, const void *note, size_t size)
{
    send_frame(proxy_of(proxy_table, actor), NULL, note, size);
}

void proxy_table_free(struct proxy_table *proxy_table)
{
    for (size_t i = 0; i < proxy_table->count; i++) {
        actor_link_close(&proxy_table->proxies[i]->link);
        free(proxy_table->proxies[i]);
    }
    for (troupe_future *future = proxy_table->futures, *older; future; future = older) {
        older = future->older;
        future_destroy(future);
    }
    free(proxy_table->proxies);
}
