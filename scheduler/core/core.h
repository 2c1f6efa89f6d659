/* The scheduler's decisions: a function from an event to effects. It has no clock, socket or lock,
 * so any order of failures can be played to it in a test.
 *
 * A job's life: its whole gang is placed and spawned; every worker is called to prepare, then to
 * listen, then to train, each call waiting for all of the one before; every worker is stopped. The
 * job ends, and its room is free, only when the last of its processes is gone.
 *
 * Nodes and jobs are numbered from 0, in the order of their NODE_JOINED and JOB_SUBMITTED. Events
 * about what has ended are ignored. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CORE_STARTUP_MS = 30000,           /* the least time that a new process has to be heard */
    CORE_LEAST_NODE_TIMEOUT_MS = 3000, /* three of a node's heartbeats */
    CORE_FAILURE_GRACE_MS = 1000,      /* from SIGTERM to SIGKILL */
    CORE_SUCCESS_GRACE_MS = 10000,
};

enum job_state { JOB_QUEUED, JOB_RUNNING, JOB_SUCCEEDED, JOB_FAILED, JOB_CANCELLED };
enum call { CALL_PREPARE, CALL_LISTEN, CALL_TRAIN };

struct demand {
    uint32_t workers;
    int64_t cpus; /* each */
    int64_t timeout_ms;
    uint32_t gpus; /* each */
};

struct event {
    enum event_kind {
        EVENT_TICK,
        EVENT_NODE_JOINED,    /* text: its name; cpus; gpus, at most 64 */
        EVENT_NODE_HEARD,     /* node */
        EVENT_NODE_LOST,      /* node */
        EVENT_JOB_SUBMITTED,  /* demand */
        EVENT_JOB_CANCELLED,  /* job; text: why; grace_ms */
        EVENT_JOB_FAULTED,    /* job; text: what the scheduler could not do for it */
        EVENT_ACTOR_ATTACHED, /* job, worker */
        EVENT_ACTOR_HEARD,    /* job, worker */
        EVENT_ACTOR_REPLIED,  /* job, worker; status; text: the error */
        EVENT_ACTOR_EXITED,   /* job, worker; text: the fault, or empty */
    } kind;
    int64_t now; /* milliseconds; never goes back */
    uint32_t node, job, worker, gpus;
    const char *text; /* borrowed for the step */
    enum status status;
    int64_t cpus, grace_ms;
    struct demand demand;
};

struct effect {
    enum effect_kind {
        EFFECT_SPAWN,     /* job, worker, node */
        EFFECT_CALL,      /* job, worker, call */
        EFFECT_STOP,      /* job, worker, node, grace_ms */
        EFFECT_FORMED,    /* job: its group is complete */
        EFFECT_ENDED,     /* job */
        EFFECT_DROP_NODE, /* node: it fell silent, and counts as lost */
    } kind;
    uint32_t node, job, worker;
    enum call call;
    int64_t grace_ms;
};

struct effects {
    struct effect *items; /* the caller frees them */
    size_t count;
};

struct core_node {
    char *name;
    int64_t free_cpus, heard;
    uint64_t free_gpus; /* a bit for each */
    bool lost;
};

struct core_worker {
    enum { WORKER_SPAWNED, WORKER_CALLED, WORKER_IDLE, WORKER_GONE } state;
    uint32_t node;
    uint64_t gpus; /* a bit for each of its node's that is its own */
    int64_t heard;
};

struct core_job {
    enum job_state state;
    struct demand demand;
    struct core_worker *workers; /* by rank, once placed; those of one node are adjacent */
    uint64_t generation;
    enum call call;           /* the latest made */
    uint32_t awaited, living; /* replies, and processes */

    /* Once `ending` is other than JOB_QUEUED, the job is stopping and will end that way. */
    enum job_state ending;
    enum status status;
    char *error; /* NULL on success */
};

/* Zeroed, it is an empty cluster. Others may read it. */
struct core {
    struct core_node *nodes;
    size_t node_count;
    struct core_job *jobs;
    size_t job_count;
    size_t queue_head;  /* no earlier job is queued */
    size_t oldest_live; /* every earlier job has ended */
};

struct effects core_step(struct core *core, const struct event *event);
void core_free(struct core *core);

static inline bool job_has_ended(const struct core_job *job)
{
    return job->state > JOB_RUNNING;
}

const char *job_state_name(enum job_state state);
