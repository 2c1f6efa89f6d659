/* What surrounds the core: the services turn messages into events, and the driver turns effects into
 * messages and files. All of it runs on the loop's thread. */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"
#include "scheduler/core/core.h"
#include "scheduler/results.h"

struct node {
    struct stream *stream; /* NULL once it is gone */
    char *host;
};

struct worker {
    struct stream *stream; /* NULL before it attaches, and once it is gone */
    int64_t pid;
    Endpoint *endpoint; /* its answer to listen */
};

struct job {
    JobSpec *spec;
    struct results *results;
    struct worker *workers;
    struct follower *followers;
};

/* Nodes and jobs have the numbers that they have in the core. */
struct scheduler {
    const char *results;
    struct loop *loop;
    struct core core;
    struct node *nodes;
    size_t node_count;
    struct job *jobs;
    size_t job_count;
    int64_t now; /* the core's clock */
};

/* Steps the core, and carries out what it decides. */
void scheduler_decide(struct scheduler *scheduler, struct event event);

/* After writing to a job's results: fails the job if that failed, and tells its followers. */
void scheduler_wrote(struct scheduler *scheduler, uint32_t job, enum status status, const struct error *err);

/* NULL unless `id` names a worker of a job that runs. */
struct worker *scheduler_find_worker(struct scheduler *scheduler, const ActorId *id);

/* The routes, in clients.c, nodes.c and actors.c. `context` is the scheduler. */
void accept_submit(void *context, struct stream *stream);
void accept_watch(void *context, struct stream *stream);
void accept_cancel(void *context, struct stream *stream);
void accept_node(void *context, struct stream *stream);
void accept_actor(void *context, struct stream *stream);

/* Sends each of the job's followers what it has not seen. */
void followers_feed(struct scheduler *scheduler, uint32_t job);
