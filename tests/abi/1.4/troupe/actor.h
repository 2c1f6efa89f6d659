/* Actor classes: plugins whose methods other programs call, through <troupe/cluster.h>.
 *
 *     static troupe_status echo(void *self, troupe_request *request)
 *     {
 *         troupe_reply(request, request->argument, request->size);
 *         return TROUPE_OK;
 *     }
 *
 *     TROUPE_ACTOR("echo", TROUPE_METHOD("echo", echo));
 *
 * An actor is a process. Its methods run one at a time, on one thread, and each caller's in the order that
 * they were called. If a method returns a failure, only that call fails. */
#ifndef TROUPE_ACTOR_H
#define TROUPE_ACTOR_H

#include "cluster.h"

/* Defines the plugin: a name, then TROUPE_METHOD()s and TROUPE_HOOK()s. */
#define TROUPE_ACTOR(name, ...) TROUPE_PLUGIN_("actor", troupe_request, name, __VA_ARGS__)

/* `name` is a string literal. A wrong signature does not compile. */
#define TROUPE_METHOD(name, function) \
    { \
        "method " name, TROUPE_SIGNATURE_(method, function), (void (*)(void)) & function \
    }

typedef struct troupe_request troupe_request;

typedef struct troupe_request_api {
    void (*reply)(troupe_request *, const void *, size_t);
    troupe_cluster *(*cluster)(troupe_request *);
} troupe_request_api;

struct troupe_request {
    troupe_call call;
    const troupe_request_api *api;
    const void *argument; /* aligned for any type, and followed by a NUL */
    size_t size;
};

/* Beside create and destroy, a class may have the hook
 *
 *   interrupt(void *self, const void *note, size_t size)
 *       Runs as soon as a client calls troupe_interrupt, perhaps on another thread while a method runs.
 *       `note` is NULL when the actor is being stopped. It must return soon, and must not call troupe. */
#define TROUPE_ARGS_METHOD (void *, troupe_request *)
#define TROUPE_ARGS_NOTE (void *, const void *, size_t)
#define TROUPE_FORMS_method(X, hook) X(hook, METHOD)
#define TROUPE_FORMS_interrupt(X, hook) X(hook, NOTE)
#define TROUPE_ACTOR_HOOKS(X) X(interrupt) X(method)

TROUPE_DECLARE_HOOKS_(TROUPE_ACTOR_HOOKS)

/* Appends to the result, which may reach 1 GiB. */
static inline void troupe_reply(troupe_request *request, const void *bytes, size_t size)
{
    request->api->reply(request, bytes, size);
}

/* A client of this actor's cluster, valid for the actor's life. Actors that it spawns belong to this one. */
static inline troupe_cluster *troupe_own_cluster(troupe_request *request)
{
    return request->api->cluster(request);
}

#endif
