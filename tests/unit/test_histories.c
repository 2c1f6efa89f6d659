/* Seeded random histories. The simulation checks each event; here, that every job comes to an end once things
 * calm. */
#include "tests/unit/simulation.h"

enum { HISTORIES = 400, EVENTS_PER_NODE = 70, NODES = 6, MAX_WORKERS = 4 };

static void submit_any(struct simulation *sim, struct rng *rng)
{
    struct demand demand = {
        .kind = (enum job_kind)rng_below(rng, 4),
        .min_workers = 1 + (uint32_t)rng_below(rng, 3),
        .cpus = 1 + (double)rng_below(rng, 2),
        .gpus = rng_below(rng, 4) == 0,
        .strategy = (enum strategy)rng_below(rng, 4),
        .labels = rng_below(rng, 5) == 0 ? "zone=x\n" : NULL,
        .priority = (int64_t)rng_below(rng, 3),
        .max_restarts = (uint32_t)rng_below(rng, 4),
        .owner = (uint32_t)rng_below(rng, 3),
    };
    if (demand.kind != KIND_GROUP) {
        demand.memory = (int64_t)rng_below(rng, 3) * SIMULATED_MEMORY / (2 * MAX_WORKERS);
        demand.gpu_share = demand.gpus * 300 * (uint32_t)rng_below(rng, 3);
    }
    demand.max_workers = demand.min_workers + (demand.kind <= KIND_COMMAND ? (uint32_t)rng_below(rng, 2) : 0);

    const struct core_job *group = core_job(&sim->core, 1 + (uint32_t)rng_below(rng, sim->jobs + 1));
    if (demand.kind == KIND_ACTOR)
        demand.min_workers = demand.max_workers = 1;
    if (demand.kind == KIND_ACTOR && group && group->demand.kind == KIND_GROUP && !group->is_stopping)
        demand =
            (struct demand){KIND_ACTOR, .gpus = group->demand.gpus, .max_restarts = 2, .group = group->id};
    simulation_submit(sim, demand);
}

static void rejoin(struct simulation *sim, uint32_t node, int64_t cpus, uint32_t gpus)
{
    simulate(sim, (struct event){EVENT_NODE_JOINED, .node = node, .gpus = gpus, .text = "again",
                                 .labels = "zone=x\n", .cpus = cpus, .memory = SIMULATED_MEMORY});
}

static void disturb_job(struct simulation *sim, struct rng *rng, const struct core_job *job)
{
    const struct core_worker *worker =
        job->worker_count ? job->workers[rng_below(rng, job->worker_count)] : NULL;
    size_t roll = rng_below(rng, 10);
    if (roll == 0)
        simulate(sim,
                 (struct event){EVENT_JOB_CANCELLED, .job = job->id, .text = "cancelled", .number = 5000});
    else if (roll == 1)
        simulate(sim, (struct event){EVENT_JOB_SCALED, .job = job->id,
                                     .number = rng_below(rng, 2) ? job->demand.min_workers
                                                                 : job->demand.max_workers});
    else if (roll < 4 && worker && worker->state != WORKER_RESERVED)
        simulate(sim, (struct event){EVENT_WORKER_EXITED, .job = job->id, .worker = worker->id,
                                     .text = "was killed"});
    else if (roll == 4 && worker && worker->is_member && job->phase == GROUP_TRAINING)
        simulate(sim,
                 (struct event){EVENT_WORKER_REPLIED, .job = job->id, .worker = worker->id, .text = "broke",
                                .status = STATUS_BROKEN, .call = CALL_TRAIN, .unreachable = &(uint32_t){0},
                                .unreachable_count = rng_below(rng, 2), .generation = job->generation});
    else if (roll == 5 && worker && worker->state == WORKER_READY)
        simulate(sim,
                 (struct event){EVENT_WORKER_REPLIED, .job = job->id, .worker = worker->id,
                                .text = rng_below(rng, 2) ? "no file" : "CUDA error", .status = STATUS_FAILED,
                                .call = CALL_TRAIN, .generation = job->generation});
    else if (roll == 6 && worker && worker->state == WORKER_SPAWNED)
        simulate(sim, (struct event){EVENT_WORKER_EXITED, .job = job->id, .worker = worker->id,
                                     .text = "did not start", .has_error = true});
    else
        simulation_finish(sim, job->id);
}

static void play_event(struct simulation *sim, struct rng *rng)
{
    uint32_t node = (uint32_t)rng_below(rng, sim->core.node_count);
    const struct core_job *job = core_job(&sim->core, 1 + (uint32_t)rng_below(rng, sim->jobs + 1));
    size_t roll = rng_below(rng, 100);
    if (roll < 55 && sim->answer_count > 0)
        simulation_answer(sim, rng_below(rng, sim->answer_count));
    else if (roll < 62)
        submit_any(sim, rng);
    else if (roll < 86 && job)
        disturb_job(sim, rng, job);
    else if (roll < 90)
        simulation_pass_time(sim, rng_below(rng, 8) ? 500 : 11000, rng_below(rng, 4) ? ALL_HEARD : node);
    else if (roll < 92)
        simulate(sim, (struct event){roll == 90 ? EVENT_NODE_LOST : EVENT_NODE_DISCONNECTED, .node = node});
    else if (roll < 94)
        simulate(sim, (struct event){EVENT_NODE_DRAINED, .node = node, .number = (int64_t)rng_below(rng, 3)});
    else
        rejoin(sim, node, 1 + (int64_t)rng_below(rng, 6), (uint32_t)rng_below(rng, 3));
}

/* Actors and groups run until they are cancelled, and the rest must finish on nodes with room for any of
 * them. */
static void wind_down(struct simulation *sim)
{
    for (uint32_t node = 0; node < NODES; node++) {
        if (sim->core.nodes[node].drain || sim->core.nodes[node].state != NODE_UP || node < MAX_WORKERS)
            simulate(sim, (struct event){EVENT_NODE_LOST, .node = node});
        rejoin(sim, node, (int64_t)2 * MAX_WORKERS, MAX_WORKERS);
        simulate(sim, (struct event){EVENT_NODE_CLEARED, .node = node});
    }

    for (uint32_t round = 0, live = 1; live > 0; round++) {
        assert_true(round < 10 + 2 * sim->jobs);
        live = 0;
        for (uint32_t id = 1; id <= sim->jobs; id++) {
            const struct core_job *job = core_job(&sim->core, id);
            live += job != NULL;
            if (job && job->demand.kind >= KIND_ACTOR)
                simulate(sim, (struct event){EVENT_JOB_CANCELLED, .job = id, .text = "cancelled"});
            else
                simulation_finish(sim, id);
        }
        simulation_settle(sim);
        simulation_pass_time(sim, 500, ALL_HEARD);
    }
}

TEST(any_history_keeps_the_invariants_and_ends_every_job)
{
    size_t endings[JOB_CANCELLED + 1] = {0};
    for (uint64_t seed = 0; seed < HISTORIES; seed++) {
        struct rng rng = {.seed = seed};
        struct simulation sim = {0};
        for (int node = 0; node < NODES; node++) {
            simulation_add_node(&sim, 1 + (int64_t)rng_below(&rng, 6), (uint32_t)rng_below(&rng, 3),
                                node % 2 ? "zone=x\n" : "");
            for (int i = 0; i < EVENTS_PER_NODE; i++)
                play_event(&sim, &rng);
        }
        wind_down(&sim);

        for (uint32_t i = 0; i < sim.jobs; i++)
            endings[sim.endings[i]]++;
        simulation_free(&sim);
    }
    assert_int_equal(endings[JOB_QUEUED], 0);
    assert_true(endings[JOB_SUCCEEDED] > HISTORIES && endings[JOB_FAILED] > HISTORIES &&
                endings[JOB_CANCELLED] > HISTORIES);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_history_keeps_the_invariants_and_ends_every_job)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
