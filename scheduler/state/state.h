/* Everything that the scheduler holds in memory. All of state/ belongs to the deciding thread, which is the
 * one that turns the event loop. An I/O thread reads only paths and keys, which never change, and
 * submissions, which change only in a turn of their job's I/O queue. */
#pragma once

#include "rpc/transport/loop.h"
#include "scheduler/core/core.h"
#include "scheduler/storage/encryption.h"
#include "scheduler/storage/identity.h"
#include "scheduler/storage/io_queue.h"
#include "scheduler/storage/store.h"

struct id_list {
    uint32_t *items;
    size_t count;
};

struct scheduler {
    struct loop *loop;
    struct core core;
    int64_t now; /* the core's clock */
    struct store *store;
    struct io_queues io;
    struct identity identity;
    struct encryption_key key;
    const char *dashboard;       /* its origin, or NULL */
    const char *private_results; /* set if it serves one `troupe run`: the folder for its job */
    bool serves_parent;          /* its one worker is the program that started it */
    char *job_folders, *uploads; /* NULL in that case */
    bool is_closing, is_sweeping;

    struct node_state *nodes; /* with the core's indices */
    struct job **jobs;        /* by id; NULL once it has been finalized */
    size_t job_capacity, live_jobs;
    StoredOwner **owners; /* with the core's indices */
    size_t owner_count;
    struct lease *leases;
    size_t lease_count;
    struct id_list timed;     /* jobs that have started, and have not reached their time limit */
    struct release *releases; /* see driver/dependencies.h */
    size_t release_count, released;

    struct id_list unstored;      /* jobs whose latest change is not in the store */
    struct error store_failure;   /* why, if the store has failed */
    struct id_list failed_writes; /* jobs whose write_error the core is yet to be told of */
};

/* Prints a line in the scheduler's own log. Any thread. */
void scheduler_log(const struct scheduler *scheduler, const char *format, ...) PRINTF_LIKE(2);

/* The results folder of a job, live or ended. The caller frees it. Any thread. */
char *scheduler_job_folder(const struct scheduler *scheduler, uint32_t id);

/* The folder of an owner's uploads, which no other owner can name. The caller frees it. Any thread. */
char *scheduler_uploads_of(const struct scheduler *scheduler, const char *owner);

/* NULL unless the disk is nearly full. The caller frees it. */
char *scheduler_disk_warning(const struct scheduler *scheduler);
void scheduler_add_disk_warning(const struct scheduler *scheduler, struct error *err);
