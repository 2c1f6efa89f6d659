/* The client of a cluster: actors, placement groups and jobs. Compiles as C11 and C++11.
 *
 * A program links with -ltroupe, for troupe_connect. An actor gets its cluster from troupe_own_cluster, and
 * links against nothing. Any number of threads may share one client. A call that fails leaves its reason in
 * troupe_error. */
#ifndef TROUPE_CLUSTER_H
#define TROUPE_CLUSTER_H

#include "plugin.h"

enum { TROUPE_TIMED_OUT = 2 }; /* a troupe_status */
enum { TROUPE_FOR_EVER = -1 }; /* a timeout; others are in milliseconds */

/* The id of an actor, a group or a job, as `troupe status` takes it. Any client may use it. */
typedef uint32_t troupe_id;

typedef struct troupe_cluster troupe_cluster;
typedef struct troupe_future troupe_future;

/* Zero is the default of each field. Lists are of "KEY=VALUE", and end with NULL. */
typedef struct troupe_actor_spec {
    const char *plugin; /* the class's file. A relative path is uploaded, and an absolute one is opened on the
                           node. */
    const char *const *options;
    const char *name; /* for troupe_find; no two live actors share one */
    const char *const *labels;
    int32_t cpus, gpus;   /* that it reserves */
    int32_t max_restarts; /* after it dies it is created anew, up to this many times */
    troupe_id group;      /* the placement group in which it takes a seat */
    bool is_detached;     /* otherwise it is killed when this client disconnects or dies */
} troupe_actor_spec;

/* A placement group: equal shares of CPUs and GPUs, called seats, reserved all at once or not at all. */
typedef struct troupe_group_spec {
    int32_t seats;
    int32_t cpus, gpus;    /* of each seat */
    const char *placement; /* as in a job file */
    const char *const *labels;
    bool is_detached;
} troupe_group_spec;

typedef void troupe_event_reader(void *context, const char *json);

typedef struct troupe_cluster_api {
    const char *(*error)(troupe_cluster *);
    void (*disconnect)(troupe_cluster *);
    troupe_status (*spawn)(troupe_cluster *, const troupe_actor_spec *, size_t, troupe_id *);
    troupe_status (*reserve)(troupe_cluster *, const troupe_group_spec *, size_t, troupe_id *);
    troupe_status (*find)(troupe_cluster *, const char *, troupe_id *);
    troupe_status (*kill)(troupe_cluster *, troupe_id);
    troupe_future *(*invoke)(troupe_cluster *, troupe_id, const char *, const void *, size_t);
    void (*interrupt)(troupe_cluster *, troupe_id, const void *, size_t);
    troupe_status (*get)(troupe_cluster *, troupe_future *, int64_t, const void **, size_t *);
    troupe_status (*wait_any)(troupe_cluster *, troupe_future *const *, size_t, int64_t, size_t *);
    void (*release)(troupe_cluster *, troupe_future *);
    troupe_status (*submit)(troupe_cluster *, const char *, const char *const *, troupe_id *);
    troupe_status (*wait)(troupe_cluster *, troupe_id, int64_t);
    troupe_status (*events)(troupe_cluster *, troupe_id, troupe_event_reader *, void *);
    troupe_status (*figure)(troupe_cluster *, troupe_id, const char *, double *);
} troupe_cluster_api;

struct troupe_cluster {
    const troupe_cluster_api *api;
};

/* `file` is the scheduler's cluster.yaml; NULL means the one that TROUPE_CLUSTER names. Returns NULL on
 * failure, with the reason in `error`. */
TROUPE_EXTERN_ __attribute__((visibility("default"))) troupe_cluster *
troupe_connect(const char *file, char *error, size_t size);

/* Call it once no other thread uses the client. Futures that were not released become invalid. */
static inline void troupe_disconnect(troupe_cluster *cluster)
{
    cluster->api->disconnect(cluster);
}

/* Why this thread's latest call failed. */
static inline const char *troupe_error(troupe_cluster *cluster)
{
    return cluster->api->error(cluster);
}

/* Actors */

/* Returns once the scheduler has stored the actor. Calls wait until it has been placed and has started. */
static inline troupe_status troupe_spawn(troupe_cluster *cluster, const troupe_actor_spec *spec,
                                         troupe_id *actor)
{
    return cluster->api->spawn(cluster, spec, sizeof *spec, actor);
}

static inline troupe_status troupe_reserve(troupe_cluster *cluster, const troupe_group_spec *spec,
                                           troupe_id *group)
{
    return cluster->api->reserve(cluster, spec, sizeof *spec, group);
}

static inline troupe_status troupe_find(troupe_cluster *cluster, const char *name, troupe_id *actor)
{
    return cluster->api->find(cluster, name, actor);
}

/* Ends an actor for good, a group with its actors, or a job. Returns when their processes are gone. */
static inline troupe_status troupe_kill(troupe_cluster *cluster, troupe_id id)
{
    return cluster->api->kill(cluster, id);
}

/* Copies the argument, of up to 1 GiB, and returns at once. Every future must be released. A call is made at
 * most once: if the actor dies first, the future fails with the cause. Later calls wait for its restart. */
static inline troupe_future *troupe_invoke(troupe_cluster *cluster, troupe_id actor, const char *method,
                                           const void *argument, size_t size)
{
    return cluster->api->invoke(cluster, actor, method, argument, size);
}

/* Runs the actor's interrupt hook, ahead of the calls that wait there. */
static inline void troupe_interrupt(troupe_cluster *cluster, troupe_id actor, const void *note, size_t size)
{
    cluster->api->interrupt(cluster, actor, note, size);
}

/* The result is aligned for any type, is followed by a NUL, and lasts until the future is released. Either
 * pointer may be NULL. After TROUPE_TIMED_OUT the call goes on. */
static inline troupe_status troupe_get(troupe_cluster *cluster, troupe_future *future, int64_t timeout,
                                       const void **result, size_t *size)
{
    return cluster->api->get(cluster, future, timeout, result, size);
}

/* Sets *index to the first future that has a result or has failed. NULLs are skipped. */
static inline troupe_status troupe_wait_any(troupe_cluster *cluster, troupe_future *const *futures,
                                            size_t count, int64_t timeout, size_t *index)
{
    return cluster->api->wait_any(cluster, futures, count, timeout, index);
}

/* A call that is under way goes on. Accepts NULL. */
static inline void troupe_release(troupe_cluster *cluster, troupe_future *future)
{
    cluster->api->release(cluster, future);
}

/* Jobs */

/* Like `troupe submit`, except that plugins and data are checked only on the nodes. `settings` is a list of
 * "KEY=VALUE", as for --set, or NULL. */
static inline troupe_status troupe_submit(troupe_cluster *cluster, const char *job_file,
                                          const char *const *settings, troupe_id *job)
{
    return cluster->api->submit(cluster, job_file, settings, job);
}

/* Waits for the job to end. Returns TROUPE_OK only if it succeeded. */
static inline troupe_status troupe_wait(troupe_cluster *cluster, troupe_id job, int64_t timeout)
{
    return cluster->api->wait(cluster, job, timeout);
}

/* Calls `read` with each line of events.jsonl so far. */
static inline troupe_status troupe_events(troupe_cluster *cluster, troupe_id job, troupe_event_reader *read,
                                          void *context)
{
    return cluster->api->events(cluster, job, read, context);
}

/* The latest value of a metric, or of a field of the events such as "loss" or "val_accuracy". */
static inline troupe_status troupe_figure(troupe_cluster *cluster, troupe_id job, const char *name,
                                          double *value)
{
    return cluster->api->figure(cluster, job, name, value);
}

#endif
