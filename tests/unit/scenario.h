/* What the scenarios of the scheduler's core are written with. */
#pragma once

#include "tests/unit/simulation.h"

#define SCENARIO(name) static void name(struct simulation *sim)
#define SUBMIT(...) simulation_submit(sim, (struct demand){__VA_ARGS__})
#define SEND(...) simulate(sim, (struct event){__VA_ARGS__})

#define assert_trace(expected) \
    do { \
        simulation_settle(sim); \
        assert_string_equal(text_string(&sim->trace), expected); \
        text_free(&sim->trace); \
    } while (0)

static inline void add_nodes(struct simulation *sim, size_t count, int64_t cpus)
{
    for (size_t i = 0; i < count; i++)
        simulation_add_node(sim, cpus, 0, "");
}

static inline void kill_worker(struct simulation *sim, uint32_t job, size_t index)
{
    SEND(EVENT_WORKER_EXITED, .job = job, .worker = core_job(&sim->core, job)->workers[index]->id,
         .text = "was killed");
}

static inline void assert_explained(const struct simulation *sim, uint32_t job, const char *part)
{
    struct text why = {0};
    core_explain(&sim->core, core_job(&sim->core, job), &why);
    assert_contains(text_string(&why), part);
    text_free(&why);
}

static inline void run_scenario(void **state)
{
    struct simulation sim = {0};
    (*(void (**)(struct simulation *)) * state)(&sim);
    simulation_free(&sim);
}

#define SCENARIO_TEST(scenario) \
    { \
#scenario, run_scenario, .initial_state = (void (*[])(struct simulation *)) \
        { \
            scenario \
        } \
    }
