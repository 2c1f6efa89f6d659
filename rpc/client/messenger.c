#include "rpc/client/messenger.h"

#include "base/memory.h"
#include "rpc/client/actor_link.h"

#include <stdlib.h>
#include <string.h>

struct message_link {
    struct messenger *messenger;
    uint64_t id;
    bool has_ended;
    struct framer framer;    /* unless it leads to an actor */
    struct actor_link actor; /* zeroed unless it does */
};

static struct message_link *add_link(struct messenger *messenger)
{
    struct message_link *link = *APPEND(messenger->links, messenger->link_count) =
        memory_new(1, sizeof *link);
    link->messenger = messenger;
    link->id = ++messenger->last_id;
    return link;
}

static int compare_ids(const void *id, const void *item)
{
    uint64_t wanted = *(const uint64_t *)id, found = (*(struct message_link *const *)item)->id;
    return (wanted > found) - (wanted < found);
}

static struct message_link **find_link(const struct messenger *messenger, uint64_t id)
{
    return messenger->link_count == 0
               ? NULL
               : bsearch(&id, messenger->links, messenger->link_count, sizeof *messenger->links, compare_ids);
}

static void end_link(struct message_link *link, enum arrival_kind kind, const char *why)
{
    if (!link->has_ended)
        inbox_add_copy(link->messenger->inbox, kind, link->id, why, strlen(why));
    link->has_ended = true;
}

/* Links to a contact, and from anyone */

/* Only troupe_invoke names a method. */
static void refuse_method(struct message_link *link)
{
    static const char why[] = "a Python actor takes calls only from Python";
    Frame refusal = FRAME__INIT;
    refusal.has_failed = true;
    refusal.data = (ProtobufCBinaryData){strlen(why), (uint8_t *)why};
    framer_send(&link->framer, refusal);
}

static void take_frames(void *context, const void *message)
{
    struct message_link *link = context;
    const Frames *frames = message;
    for (size_t i = 0; i < frames->n_frames; i++) {
        const Frame *frame = frames->frames[i];
        struct text data;
        if (*frame->method && !frame->is_partial)
            refuse_method(link);
        else if (!*frame->method && !frame->is_interrupt && framer_take(&link->framer, frame, &data))
            inbox_add(link->messenger->inbox, ARRIVAL_MESSAGE, link->id, data);
    }
}

static void flush(void *context)
{
    framer_flush(&((struct message_link *)context)->framer);
}

static void take_close(void *context, enum status status, const char *why)
{
    (void)status;
    struct message_link *link = context;
    framer_free(&link->framer);
    end_link(link, ARRIVAL_LINK_BROKEN, why);
}

static const struct stream_handler stream_handler = {
    .message = take_frames, .drained = flush, .closed = take_close};

static void accept_link(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct message_link *link = add_link(context);
    link->framer.stream = stream;
    stream_handle(stream, &stream_handler, link);
}

enum status messenger_listen(struct messenger *messenger, const char *host, const char *key,
                             struct contact *contact, struct error *err)
{
    static const struct route routes[] = {{"Call", .accept = accept_link}, {0}};
    return server_create_on_any_port(messenger->client->loop, host, contact, key, &actor_host__descriptor,
                                     routes, messenger, &messenger->server, err);
}

uint64_t messenger_connect(struct messenger *messenger, const struct contact *contact)
{
    struct message_link *link = add_link(messenger);
    struct channel *channel = channel_create(messenger->client->loop, contact, &actor_host__descriptor);
    link->framer.stream = channel_call(channel, "Call", &stream_handler, link);
    channel_destroy(channel);
    return link->id;
}

/* Links to an actor */

static void take_from_actor(struct actor_link *actor, struct text data, bool has_failed)
{
    (void)has_failed;
    struct message_link *link = CONTAINER_OF(actor, struct message_link, actor);
    inbox_add(link->messenger->inbox, ARRIVAL_MESSAGE, link->id, data);
}

static void lose_actor(struct actor_link *actor, size_t oldest_calls, enum actor_failure failure,
                       const char *why)
{
    static const enum arrival_kind kinds[] = {[ACTOR_DIED] = ARRIVAL_ACTOR_DIED,
                                              [ACTOR_UNREACHABLE] = ARRIVAL_LINK_BROKEN,
                                              [ACTOR_IS_DEAD] = ARRIVAL_ACTOR_GONE,
                                              [ACTOR_NOT_FOUND] = ARRIVAL_ACTOR_NOT_FOUND};
    (void)oldest_calls;
    framer_free(&actor->framer); /* or what is queued would reach the actor's next start */
    end_link(CONTAINER_OF(actor, struct message_link, actor), kinds[failure], why);
}

/* The link as a whole counts as one call, so that it is always told why it ended. */
uint64_t messenger_connect_actor(struct messenger *messenger, uint32_t job)
{
    static const struct actor_link_handler handler = {take_from_actor, lose_actor};
    struct message_link *link = add_link(messenger);
    link->actor = (struct actor_link){messenger->client, job, &handler, .pending = 1};
    return link->id;
}

/* Either kind */

void messenger_send(struct messenger *messenger, uint64_t id, const void *message, size_t size)
{
    struct message_link **link = find_link(messenger, id);
    if (!link || (*link)->has_ended)
        return;

    Frame frame = FRAME__INIT;
    frame.data = (ProtobufCBinaryData){size, (uint8_t *)message};
    struct framer *framer = (*link)->actor.job ? &(*link)->actor.framer : &(*link)->framer;
    if ((*link)->actor.job)
        actor_link_send(&(*link)->actor, frame);
    else
        framer_send(framer, frame);
    if (framer->stream && framer->count > 0) /* it waits behind another */
        loop_note_sending(messenger->client->loop);
}

static void destroy_link(struct message_link *link)
{
    if (link->actor.job)
        actor_link_close(&link->actor);
    if (link->framer.stream)
        stream_abandon(link->framer.stream);
    framer_free(&link->framer);
    free(link);
}

void messenger_disconnect(struct messenger *messenger, uint64_t id)
{
    struct message_link **link = find_link(messenger, id);
    if (!link)
        return;

    destroy_link(*link);
    size_t later = --messenger->link_count - (size_t)(link - messenger->links);
    memmove(link, link + 1, later * sizeof *link);
}

void messenger_close(struct messenger *messenger)
{
    server_close(messenger->server);
    while (messenger->link_count > 0)
        destroy_link(messenger->links[--messenger->link_count]);
    server_destroy(messenger->server);
    free(messenger->links);
    messenger->server = NULL;
    messenger->links = NULL;
}
