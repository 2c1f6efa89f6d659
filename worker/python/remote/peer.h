/* The extension module of Python's actors and tasks, which python/troupe/_remote/native.pyi describes. A Peer
 * is one process's connections: to the scheduler, and to the other processes of its program. */
#pragma once

#include "worker/python/limited_api.h"

#include "rpc/client/followers.h"
#include "rpc/client/library.h"
#include "rpc/client/messenger.h"
#include "worker/actor/actor.h"

/* Nobody wants Python's lock while they hold the loop's, so a short call need not let go of Python's. */
struct peer {
    PyObject object;
    pid_t pid;
    struct library *library; /* `own_library` in a driver, and otherwise the actor's */
    struct library own_library;
    struct actor_settings settings;
    struct inbox inbox;
    struct messenger messenger;
    struct followers followers;
    bool is_closed;
};

#define WITH_LOOP(peer, ...) \
    do { \
        loop_lock((peer)->inbox.loop); \
        __VA_ARGS__; \
        loop_unlock((peer)->inbox.loop); \
    } while (0)

#define PEER_METHOD(name) PyObject *peer_##name(PyObject *self, PyObject *arguments)

/* Python wants a type's functions as data pointers, which ISO C does not allow. */
#define SLOT(function) (__extension__(void *)(function))

/* lifecycle.c */
PEER_METHOD(open_driver);
PEER_METHOD(open_actor);
PEER_METHOD(close);
void peer_destroy(PyObject *self);

/* The peer, or NULL with an exception if it is not open or the arguments are not of that format. */
struct peer *peer_begin_call(PyObject *self, PyObject *arguments, const char *format, ...);

/* messages.c */
PEER_METHOD(connect);
PEER_METHOD(connect_actor);
PEER_METHOD(disconnect);
PEER_METHOD(send);
PEER_METHOD(follow);
PEER_METHOD(wait);
PEER_METHOD(set_epoch);
PEER_METHOD(take);

/* requests.c: to the scheduler. */
PEER_METHOD(submit);
PEER_METHOD(count_room);
PEER_METHOD(hold_cpus);
PEER_METHOD(cancel);
PEER_METHOD(start);
PEER_METHOD(find);
PEER_METHOD(status);
PEER_METHOD(nodes);

/* mapping.c */
extern PyType_Spec mapping_spec;

/* pages.c: functions of the module. */
PyObject *pages_memfd_create(PyObject *module, PyObject *arguments);
PyObject *pages_copy(PyObject *module, PyObject *arguments);
PyObject *pages_punch_hole(PyObject *module, PyObject *arguments);
