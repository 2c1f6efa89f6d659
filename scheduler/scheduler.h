/* The scheduler's process: places jobs on nodes, brings their workers together, and keeps their results.
 *
 * Its folders are layers, and each uses only those below it:
 *
 *   service/    turns gRPC calls into events for the core
 *   driver/     gives the core an event, stores what it decides, and has that carried out
 *   dispatch/   sends orders to nodes and actors, and updates to clients
 *   state/      the jobs, workers and nodes in memory
 *   storage/    the database, results folders, checkpoints, and the I/O threads that write them
 *   core/       the decisions, as a pure function
 *
 * One thread, the deciding thread, turns the event loop. Everything runs on it unless a comment says "I/O
 * thread". */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"
#include "scheduler/storage/identity.h"

#include <sys/types.h>

#define SCHEDULER_JOBS "jobs" /* in its state: a results folder for each, named by its id */

struct scheduler_settings {
    const char *state; /* its folder */
    const char *host;  /* to listen on */
    int port;          /* 0 for the one that it last used, or at first any */
    const char *advertised_host;
    const char *dashboard; /* its origin, for clients to ask for; or NULL */

    /* Unless it is 0, the cluster is that process's own, which is our parent. It then ends with the process,
     * and has one node for good. */
    pid_t program;

    /* Called once it listens, and before it writes the cluster file. `contact` is for this machine. */
    enum status (*opened)(void *context, const struct contact *contact, const struct credentials *credentials,
                          struct error *err);
    void *context;
};

/* Serves until SIGTERM. Jobs go on without it. */
enum status scheduler_serve(const struct scheduler_settings *settings, struct error *err);

struct private_settings {
    struct contact contact;
    const char *results; /* the job's folder */
    int ready_fd;        /* is closed once it listens */

    /* NULL, unless nodes on other machines share the job's disk. Then it also listens there, with TLS. */
    const char *host, *cluster_file;
};

/* For one `troupe run`: keeps nothing but the job's results, and at SIGTERM cancels what has not ended. */
enum status scheduler_serve_privately(const struct private_settings *settings, struct error *err);

/* For a program that was started with no launcher, and is this process's parent: serves the job whose one
 * worker it is, and returns how that ended. It takes the submission, and calls `opened` with the program's
 * ticket. */
enum status scheduler_serve_parent(Submission *submission, const char *results,
                                   void (*opened)(const char *results, const char *ticket),
                                   struct error *err);
