/* Runs own_loop.h on real processes and real collectives, with the test as their scheduler. Workers are
 * numbered in the order that they start. */
#pragma once

#include "tests/engine/own_loop.h"

enum { JOB_MAX_WORKERS = 10, JOB_MAX_FAULTS = 6 };

enum fault_action {
    FAULT_KILL,                   /* at a fault point */
    FAULT_KILL_ONCE_CHECKPOINTED, /* the same, when the job has a whole checkpoint */
    FAULT_MISS_TALLY, /* of the vote of that name: the others pass it, and this worker sees it fail */
    FAULT_GROW,       /* asks for one more worker */
    FAULT_LEAVE,      /* asks to be scaled away */
};

/* It happens once, when the worker first gets to the point in that step or a later one. */
struct fault {
    size_t worker;
    const char *point; /* NULL ends a list */
    int64_t step;
    enum fault_action action;
};

struct job {
    struct own_settings settings;
    const char *backend;
    size_t workers;
    bool replaces; /* each worker that is lost */
    struct fault faults[JOB_MAX_FAULTS];
};

/* In memory that the workers share with the test. */
struct job_report {
    bool has_fired[JOB_MAX_FAULTS];
    bool has_finished[JOB_MAX_WORKERS];
    struct own_outcome outcomes[JOB_MAX_WORKERS];
    _Atomic int64_t checkpoint; /* the newest step */

    size_t world_size; /* at the end */
    size_t rollbacks;
    int64_t rolled_back_to;
    char error[512]; /* empty unless a worker failed, or the job hung */
};

/* Returns when every worker is gone. The report lasts until the next call. */
const struct job_report *job_run(const struct job *job);

/* faults.c: in a worker's process, before it trains. */
void faults_arm(const struct job *job, size_t worker, struct actor *actor, struct job_report *report);
