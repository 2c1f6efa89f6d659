/* The scheduler's core on a simulated clock, with nodes and workers that obey it. After every event it checks
 * that nothing is placed twice, over capacity, or as half a gang. */
#pragma once

#include "scheduler/core/core.h"
#include "tests/unit/unit.h"

/* A zeroed one is an empty cluster. */
struct simulation {
    struct core core;
    int64_t now;
    uint32_t jobs;
    struct text trace;     /* of what the core had done, for a test to compare */
    struct event *answers; /* that nodes and workers are yet to give */
    size_t answer_count;
    enum job_state *endings; /* by id - 1; JOB_QUEUED until it ends */
    struct text last_error;
};

void simulate(struct simulation *sim, struct event event);

/* Delivers one answer, out of turn unless an earlier one is about the same job. */
void simulation_answer(struct simulation *sim, size_t index);
void simulation_settle(struct simulation *sim); /* delivers all */

/* Ticks, with every node and worker heard but those on `silent_node`. */
void simulation_pass_time(struct simulation *sim, int64_t milliseconds, uint32_t silent_node);
#define ALL_HEARD UINT32_MAX

#define SIMULATED_MEMORY (INT64_C(8) << 30)

/* The first is named "a". */
uint32_t simulation_add_node(struct simulation *sim, int64_t cpus, uint32_t gpus, const char *labels);

/* `least`, `most` and `cpus` are 1 unless they are set, and the timeout 10 s. */
uint32_t simulation_submit(struct simulation *sim, struct demand demand);

/* Its workers come to their end, with success. */
void simulation_finish(struct simulation *sim, uint32_t id);

void simulation_free(struct simulation *sim);
