/* A peer's links and its inbox. */
#include "worker/python/remote/peer.h"

#include "base/clock.h"
#include "base/memory.h"

#include <stdio.h>

PEER_METHOD(connect)
{
    const char *address, *token, *certificate;
    struct peer *peer = peer_begin_call(self, arguments, "(sss)", &address, &token, &certificate);
    if (!peer)
        return NULL;

    uint64_t link;
    struct contact contact = {0};
    snprintf(contact.address, sizeof contact.address, "%s", address);
    snprintf(contact.token, sizeof contact.token, "%s", token);
    snprintf(contact.certificate, sizeof contact.certificate, "%s", certificate);
    WITH_LOOP(peer, link = messenger_connect(&peer->messenger, &contact));
    return PyLong_FromUnsignedLongLong(link);
}

PEER_METHOD(connect_actor)
{
    unsigned job;
    struct peer *peer = peer_begin_call(self, arguments, "I", &job);
    if (!peer)
        return NULL;

    uint64_t link;
    WITH_LOOP(peer, link = messenger_connect_actor(&peer->messenger, job));
    return PyLong_FromUnsignedLongLong(link);
}

PEER_METHOD(disconnect)
{
    unsigned long long link;
    struct peer *peer = peer_begin_call(self, arguments, "K", &link);
    if (!peer)
        return NULL;

    WITH_LOOP(peer, messenger_disconnect(&peer->messenger, link));
    Py_RETURN_NONE;
}

PEER_METHOD(send)
{
    unsigned long long link;
    const char *message;
    Py_ssize_t size;
    struct peer *peer = peer_begin_call(self, arguments, "Ky#", &link, &message, &size);
    if (!peer)
        return NULL;

    WITH_LOOP(peer, messenger_send(&peer->messenger, link, message, (size_t)size));
    Py_RETURN_NONE;
}

PEER_METHOD(follow)
{
    unsigned job;
    struct peer *peer = peer_begin_call(self, arguments, "I", &job);
    if (!peer)
        return NULL;

    WITH_LOOP(peer, followers_add(&peer->followers, job));
    Py_RETURN_NONE;
}

PEER_METHOD(wait)
{
    unsigned long long epoch;
    long long timeout_ms;
    struct peer *peer = peer_begin_call(self, arguments, "KL", &epoch, &timeout_ms);
    if (!peer)
        return NULL;

    WITHOUT_GIL(WITH_LOOP(peer, inbox_wait(&peer->inbox, epoch, clock_milliseconds() + timeout_ms)));
    Py_RETURN_NONE;
}

PEER_METHOD(set_epoch)
{
    unsigned long long epoch;
    struct peer *peer = peer_begin_call(self, arguments, "K", &epoch);
    if (!peer)
        return NULL;

    WITH_LOOP(peer, inbox_set_epoch(&peer->inbox, epoch));
    Py_RETURN_NONE;
}

/* Running out of memory here would lose messages, so it aborts, as any small allocation does. */
PEER_METHOD(take)
{
    PyObject *append;
    struct peer *peer = peer_begin_call(self, arguments, "O", &append);
    if (!peer)
        return NULL;

    struct arrivals taken;
    WITH_LOOP(peer, taken = inbox_take(&peer->inbox));
    for (const struct arrival *each = taken.items; each < taken.items + taken.count; each++) {
        PyObject *result =
            PyObject_CallFunction(append, "((iKy#))", (int)each->kind, (unsigned long long)each->source,
                                  text_string(&each->data), (Py_ssize_t)each->data.length);
        Py_DecRef(memory_require(result));
    }
    arrivals_free(&taken);
    Py_RETURN_NONE;
}
