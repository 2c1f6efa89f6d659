#include "tests/engine/fake_actor.h"

#include "rpc/proto/message.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

struct actor {
    int socket;
    pthread_t reader;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t changed;
    struct actor_handlers handlers;
    ActorOrder **calls;
    size_t call_count, taken, interrupts;
    bool is_stopping;
};

void packet_send(int socket, const void *message)
{
    struct text packed = {0};
    message_pack(message, &packed);
    send(socket, packed.data, packed.length, MSG_NOSIGNAL); /* the other end may have been killed */
    text_free(&packed);
}

void *packet_receive(int socket, const ProtobufCMessageDescriptor *descriptor)
{
    uint8_t bytes[1 << 14];
    ssize_t size = recv(socket, bytes, sizeof bytes, 0);
    return size > 0 ? message_unpack(descriptor, (ProtobufCBinaryData){(size_t)size, bytes}) : NULL;
}

static void *read_orders(void *context)
{
    struct actor *actor = context;
    for (bool is_open = true; is_open;) {
        ActorOrder *order = packet_receive(actor->socket, &actor_order__descriptor);
        is_open = order != NULL;
        pthread_mutex_lock(&actor->lock);
        if (order && order->kind_case == ACTOR_ORDER__KIND_CALL) {
            *APPEND(actor->calls, actor->call_count) = order;
        } else {
            ProtobufCBinaryData note = order ? order->interrupt : (ProtobufCBinaryData){0};
            if (actor->handlers.interrupt)
                actor->handlers.interrupt(actor->handlers.context, note.data, note.len);
            actor->interrupts++;
            message_free(order);
        }
        actor->is_stopping = !is_open;
        pthread_cond_signal(&actor->changed);
        pthread_mutex_unlock(&actor->lock);
    }
    return NULL;
}

struct actor *fake_actor_open(int socket)
{
    struct actor *actor = memory_new(1, sizeof *actor);
    actor->socket = socket;
    pthread_mutex_init(&actor->lock, NULL);
    pthread_cond_init(&actor->changed, NULL);
    return actor;
}

void fake_actor_close(struct actor *actor)
{
    pthread_join(actor->reader, NULL);
    for (size_t i = 0; i < actor->call_count; i++)
        message_free(actor->calls[i]);
    free(actor->calls);
    free(actor);
}

void fake_actor_ask(struct actor *actor, const char *note)
{
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_STUCK;
    report.stuck = (char *)note;

    pthread_mutex_lock(&actor->lock);
    actor_report(actor, &report);
    for (size_t before = actor->interrupts; actor->interrupts == before;)
        pthread_cond_wait(&actor->changed, &actor->lock);
    pthread_mutex_unlock(&actor->lock);
}

/* What the engine calls */

/* A real worker is sent nothing until it has said that it is ready. This one reads nothing until then. */
void actor_set_handlers(struct actor *actor, struct actor_handlers handlers)
{
    pthread_mutex_lock(&actor->lock);
    actor->handlers = handlers;
    pthread_mutex_unlock(&actor->lock);
    if (handlers.interrupt && pthread_create(&actor->reader, NULL, read_orders, actor) != 0)
        abort();
}

bool actor_next_call(struct actor *actor, struct actor_call *out)
{
    pthread_mutex_lock(&actor->lock);
    while (!actor->is_stopping && actor->taken == actor->call_count)
        pthread_cond_wait(&actor->changed, &actor->lock);
    const ActorCall *call = actor->is_stopping ? NULL : actor->calls[actor->taken++]->call;
    pthread_mutex_unlock(&actor->lock);

    if (call)
        *out = (struct actor_call){call->id, call->method, call->argument.data, call->argument.len};
    return call != NULL;
}

void actor_reply(struct actor *actor, enum status status, const struct text *result, const struct error *err)
{
    ActorReply reply = ACTOR_REPLY__INIT;
    pthread_mutex_lock(&actor->lock);
    reply.id = actor->calls[actor->taken - 1]->call->id;
    pthread_mutex_unlock(&actor->lock);
    reply.status = (int32_t)status;
    reply.error = status == STATUS_OK ? reply.error : (char *)err->message;
    reply.result = result ? message_bytes(result) : reply.result;

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_REPLY;
    report.reply = &reply;
    actor_report(actor, &report);
}

void actor_report(struct actor *actor, const ActorReport *report)
{
    packet_send(actor->socket, report);
}

/* The test's workers share the folder of checkpoints, and publish no events and no trace. */

bool actor_offer_file(struct actor *actor, const FileChunk *whole)
{
    (void)actor, (void)whole;
    abort();
}

enum status actor_download_checkpoint(struct actor *actor, const char *name, const char *destination,
                                      struct error *err)
{
    (void)actor, (void)name, (void)destination, (void)err;
    abort();
}

void actor_publish(struct actor *actor, Record *record)
{
    (void)actor, (void)record;
    abort();
}

void actor_send_file(struct actor *actor, const FileChunk *whole)
{
    (void)actor, (void)whole;
    abort();
}

uint32_t actor_worker(const struct actor *actor)
{
    (void)actor;
    return 0;
}

/* Their scheduler is never away. */

bool actor_has_private_scheduler(const struct actor *actor)
{
    (void)actor;
    return true;
}

bool actor_is_cut_off(struct actor *actor)
{
    (void)actor;
    return false;
}

bool actor_await_outage(struct actor *actor)
{
    (void)actor;
    abort();
}

void actor_resume_call(struct actor *actor, uint64_t id)
{
    (void)actor, (void)id;
    abort();
}
