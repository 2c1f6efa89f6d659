/* Opening a peer, in a program's driver or in a process that a node has started, and closing it. */
#include "worker/python/remote/peer.h"

#include "base/crash_context.h"
#include "base/process.h"
#include "rpc/proto/actor.pb-c.h"
#include "rpc/proto/message.h"
#include "rpc/transport/credentials.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct peer *peer_begin_call(PyObject *self, PyObject *arguments, const char *format, ...)
{
    struct peer *peer = (struct peer *)self;
    if (!peer->library || peer->is_closed) {
        python_raise(STATUS_FAILED, &(struct error){"troupe.shutdown() has been called"});
        return NULL;
    }

    va_list places;
    va_start(places, format);
    bool is_parsed = PyArg_VaParse(arguments, format, places);
    va_end(places);
    return is_parsed ? peer : NULL;
}

static void use_library(struct peer *peer, struct library *library)
{
    peer->pid = getpid();
    peer->library = library;
    peer->inbox.loop = library->client.loop;
    peer->messenger = (struct messenger){&library->client, .inbox = &peer->inbox};
    peer->followers = (struct followers){&library->client, .inbox = &peer->inbox};
    library_hold_lease(library);
}

static PyObject *describe(const struct peer *peer, const struct contact *own, const char *node)
{
    const struct contact *scheduler = &peer->library->client.contact;
    return Py_BuildValue("(sss)(sss)Ks", own->address, own->token, own->certificate, scheduler->address,
                         scheduler->token, scheduler->certificate,
                         (unsigned long long)peer->library->identity, node);
}

/* A driver has no node to vouch for it, so it makes its own token and certificate. Its workers are given
 * them. */
static enum status listen_as_driver(struct peer *peer, struct contact *own, struct error *err)
{
    struct credentials credentials = {0};
    char *host = NULL;
    enum status status = contact_find_own_host(&peer->library->client.contact, &host, err);
    if (status == STATUS_OK)
        status = contact_create_token(own, err);
    if (status == STATUS_OK)
        status = credentials_create(&credentials, err);
    memcpy(own->certificate, credentials.certificate, sizeof own->certificate);
    if (status == STATUS_OK)
        status = messenger_listen(&peer->messenger, host, credentials.key, own, err);
    free(host);
    return status;
}

PEER_METHOD(open_driver)
{
    struct peer *peer = (struct peer *)self;
    const char *file;
    if (!PyArg_ParseTuple(arguments, "iy", &peer->inbox.unattended, &file))
        return NULL;

    struct error err;
    struct client client;
    enum status status = client_open(&client, file, &err);
    if (status != STATUS_OK)
        return python_raise(status, &err);

    struct contact own = {0};
    library_open(&peer->own_library, client.loop, &client.contact);
    use_library(peer, &peer->own_library);
    status = listen_as_driver(peer, &own, &err);
    if (status == STATUS_OK)
        status = loop_start_background(client.loop, &err);
    loop_unlock(client.loop);
    return status == STATUS_OK ? describe(peer, &own, "") : python_raise(status, &err);
}

static void take_interrupt(void *context, const void *note, size_t size)
{
    (void)size;
    if (!note)
        inbox_add(context, ARRIVAL_STOP, 0, (struct text){0});
}

/* The scheduler's one call says where to listen, and is answered with the address. */
static enum status listen_as_actor(struct peer *peer, struct actor *actor, const ActorInit *init,
                                   struct contact *own, struct error *err)
{
    enum status status;
    snprintf(own->token, sizeof own->token, "%s", init->token);
    snprintf(own->certificate, sizeof own->certificate, "%s", init->certificate);
    WITH_LOOP(peer, status = messenger_listen(&peer->messenger, init->host, init->key, own, err));

    struct text address = {0};
    text_printf(&address, "%s", own->address);
    actor_reply(actor, status, status == STATUS_OK ? &address : NULL, err);
    text_free(&address);
    return status;
}

/* The actor lasts as long as the process. */
static enum status open_actor(struct peer *peer, struct contact *own, ActorInit **init, struct error *err)
{
    struct actor *actor = NULL;
    enum status status = contact_import(&peer->settings.contact, err);
    if (status == STATUS_OK)
        status = crash_context_adopt(PROCESS_EXTRA_FD, err);
    if (status == STATUS_OK)
        status = actor_open(&peer->settings, &actor, err);
    if (status != STATUS_OK)
        return status;

    struct library *library = actor_library(actor);
    loop_lock(library->client.loop);
    use_library(peer, library);
    loop_unlock(library->client.loop);
    actor_set_handlers(actor, (struct actor_handlers){&peer->inbox, .interrupt = take_interrupt});

    struct actor_call call;
    if (!actor_next_call(actor, &call))
        return STATUS_INTERRUPTED;
    *init =
        message_unpack(&actor_init__descriptor, (ProtobufCBinaryData){call.size, (uint8_t *)call.argument});
    return *init ? listen_as_actor(peer, actor, *init, own, err)
                 : error_set(err, STATUS_FAILED, "an actor got an ActorInit that is malformed");
}

PEER_METHOD(open_actor)
{
    struct peer *peer = (struct peer *)self;
    long long heartbeat_ms;
    if (!PyArg_ParseTuple(arguments, "iIIL", &peer->inbox.unattended, &peer->settings.job,
                          &peer->settings.worker, &heartbeat_ms))
        return NULL;

    struct error err;
    struct contact own = {0};
    ActorInit *init = NULL;
    peer->settings.heartbeat_ms = heartbeat_ms;
    Py_INCREF(self);
    enum status status = open_actor(peer, &own, &init, &err);
    PyObject *result = status == STATUS_OK ? describe(peer, &own, init->node) : NULL;
    if (status == STATUS_INTERRUPTED)
        PyErr_SetNone(PyExc_SystemExit);
    else if (status != STATUS_OK)
        python_raise(status, &err);
    message_free(init);
    return result;
}

/* Other threads may still be in a call, so the loop stays until the object goes. */
static void close_driver(struct peer *peer)
{
    peer->library->client.is_abandoned = true;
    inbox_set_epoch(&peer->inbox, UINT64_MAX);
    followers_close(&peer->followers);
    messenger_close(&peer->messenger);
    library_close(peer->library);
    loop_stop_background(peer->inbox.loop);
}

PEER_METHOD(close)
{
    (void)arguments;
    struct peer *peer = (struct peer *)self;
    bool was_open = peer->library == &peer->own_library && !peer->is_closed;
    peer->is_closed = true;
    if (was_open)
        WITHOUT_GIL(WITH_LOOP(peer, close_driver(peer)));
    Py_RETURN_NONE;
}

/* A forked child has none of the loop's threads, and must leave its parent's connections alone. */
void peer_destroy(PyObject *self)
{
    struct peer *peer = (struct peer *)self;
    if (peer->library && peer->pid == getpid()) {
        loop_lock(peer->inbox.loop);
        if (!peer->is_closed)
            close_driver(peer);
        loop_destroy(peer->inbox.loop);
        arrivals_free(&peer->inbox.arrivals);
    }

    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}
