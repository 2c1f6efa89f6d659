/* Scenarios of owners' limits, arrays, held jobs, memory and shares of a GPU. */
#include "tests/unit/scenario.h"

static void limit(struct simulation *sim, uint32_t owner, int64_t cpus, int64_t gpu_shares)
{
    SEND(EVENT_OWNER_LIMITED, .owner = owner, .limits = {cpus, gpu_shares, .weight = 1});
}

static void finish(struct simulation *sim, uint32_t job)
{
    simulation_settle(sim);
    simulation_finish(sim, job);
}

static uint64_t gpus_of(struct simulation *sim, uint32_t job)
{
    return core_job(&sim->core, job)->workers[0]->gpus;
}

SCENARIO(an_owner_at_its_limit_holds_nobody_else_back)
{
    simulation_add_node(sim, 8, 4, "");
    limit(sim, 1, 3, 2000);
    SUBMIT(KIND_COMMAND, .gpus = 2, .owner = 1);
    SUBMIT(KIND_COMMAND, .gpus = 1, .owner = 1);
    SUBMIT(KIND_COMMAND, .cpus = 3, .owner = 1);
    SUBMIT(KIND_COMMAND, .gpus = 2, .owner = 2);
    assert_trace("start 1 on a; start 4 on a; ");
    assert_explained(sim, 2, "its owner holds 2 of a limit of 2 GPUs");
    assert_explained(sim, 3, "its owner holds 1 of a limit of 3 CPUs");

    limit(sim, 1, CORE_NO_LIMIT, 2000);
    assert_trace("start 3 on a; ");
    finish(sim, 1);
    assert_trace("start 2 on a; 1 succeeded; ");
}

SCENARIO(an_elastic_job_grows_only_to_its_owners_limit)
{
    add_nodes(sim, 1, 8);
    limit(sim, 1, 2, CORE_NO_LIMIT);
    SUBMIT(.min_workers = 1, .max_workers = 8, .owner = 1);
    assert_trace("form 1 g1 on a a; ");
    kill_worker(sim, 1, 0);
    simulation_pass_time(sim, 5000, ALL_HEARD);
    simulation_settle(sim);
    assert_true(core_owner(&sim->core, 1)->held.cpus <= 2);
}

SCENARIO(an_owners_small_jobs_cannot_starve_its_large_one)
{
    add_nodes(sim, 1, 16);
    limit(sim, 1, 4, CORE_NO_LIMIT);
    SUBMIT(KIND_COMMAND, .cpus = 2, .owner = 1);
    SUBMIT(KIND_COMMAND, .cpus = 4, .owner = 1);
    SUBMIT(KIND_COMMAND, .owner = 1);
    assert_trace("start 1 on a; start 3 on a; ");

    finish(sim, 1);
    assert_trace("1 succeeded; ");
    SUBMIT(KIND_COMMAND, .owner = 1);
    assert_explained(sim, 4, "job 2 goes first, within its owner's limits");
    finish(sim, 3);
    assert_trace("start 2 on a; 3 succeeded; ");
}

SCENARIO(another_owner_passes_a_waiting_job_only_once_that_has_waited_long)
{
    simulation_add_node(sim, 8, 4, "");
    SUBMIT(KIND_COMMAND, .gpus = 2, .owner = 1);
    SUBMIT(KIND_COMMAND, .gpus = 4, .owner = 2);
    SUBMIT(KIND_COMMAND, .gpus = 1, .owner = 1);
    SUBMIT(KIND_COMMAND, .owner = 1);
    assert_trace("start 1 on a; start 4 on a; ");
    assert_explained(sim, 3, "job 2 goes first");

    sim->now += CORE_EXCLUSIVE_MS - 1000;
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_trace("");
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_trace("start 3 on a; ");
}

SCENARIO(an_array_runs_so_many_at_once_and_others_pass_it)
{
    add_nodes(sim, 1, 4);
    for (int i = 0; i < 4; i++)
        SUBMIT(KIND_COMMAND, .array = 1, .max_running = 2);
    SUBMIT(.kind = KIND_COMMAND);
    assert_trace("start 1 on a; start 2 on a; start 5 on a; ");
    assert_explained(sim, 3, "its array may run 2 at once");
    finish(sim, 2);
    assert_trace("2 succeeded; start 3 on a; ");
}

SCENARIO(a_held_job_reserves_nothing_until_it_is_released)
{
    add_nodes(sim, 1, 1);
    SUBMIT(KIND_COMMAND, .is_held = true);
    SUBMIT(KIND_COMMAND, .is_held = true);
    SUBMIT(.kind = KIND_COMMAND);
    finish(sim, 3);
    assert_trace("start 3 on a; 3 succeeded; ");
    SEND(EVENT_JOB_RELEASED, .job = 1, .text = "the other failed");
    SEND(EVENT_JOB_RELEASED, .job = 2);
    assert_trace("1 failed; start 2 on a; ");
    assert_string_equal(text_string(&sim->last_error), "the other failed");
}

SCENARIO(memory_is_reserved)
{
    add_nodes(sim, 2, 8);
    SUBMIT(KIND_COMMAND, .min_workers = 2, .memory = SIMULATED_MEMORY * 3 / 4);
    SUBMIT(KIND_COMMAND, .memory = SIMULATED_MEMORY / 2);
    SUBMIT(KIND_COMMAND, .memory = SIMULATED_MEMORY + 1);
    assert_trace("start 1 on a; start 1 on b; ");
    assert_explained(sim, 2, "with 1 CPU and 4.0 GiB, and there is room for 0 now");
    assert_explained(sim, 3, "even with nothing running");
}

SCENARIO(shares_fill_one_gpu_before_they_take_another_and_never_span_two)
{
    simulation_add_node(sim, 16, 3, "");
    static const uint32_t shares[] = {600, 600, 333, 0, 500, 400};
    for (size_t i = 0; i < COUNT_OF(shares); i++)
        SUBMIT(KIND_COMMAND, .gpus = 1, .gpu_share = shares[i]);
    assert_trace("start 1 on a; start 2 on a; start 3 on a; start 4 on a; start 6 on a; ");
    assert_true(gpus_of(sim, 1) == gpus_of(sim, 3) && gpus_of(sim, 2) == gpus_of(sim, 6));
    assert_explained(sim, 5, "0.5 of a GPU, and there is room for 0 now");
}

SCENARIO(shares_cannot_starve_a_job_that_needs_the_whole_gpu)
{
    simulation_add_node(sim, 16, 1, "");
    SUBMIT(KIND_COMMAND, .gpus = 1, .gpu_share = 250);
    SUBMIT(KIND_COMMAND, .gpus = 1);
    SUBMIT(KIND_COMMAND, .gpus = 1, .gpu_share = 250);
    finish(sim, 1);
    assert_trace("start 1 on a; start 3 on a; 1 succeeded; ");
    SUBMIT(KIND_COMMAND, .gpus = 1, .gpu_share = 250);
    finish(sim, 3);
    assert_trace("start 2 on a; 3 succeeded; ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO_TEST(an_owner_at_its_limit_holds_nobody_else_back),
        SCENARIO_TEST(an_elastic_job_grows_only_to_its_owners_limit),
        SCENARIO_TEST(an_owners_small_jobs_cannot_starve_its_large_one),
        SCENARIO_TEST(another_owner_passes_a_waiting_job_only_once_that_has_waited_long),
        SCENARIO_TEST(an_array_runs_so_many_at_once_and_others_pass_it),
        SCENARIO_TEST(a_held_job_reserves_nothing_until_it_is_released),
        SCENARIO_TEST(memory_is_reserved),
        SCENARIO_TEST(shares_fill_one_gpu_before_they_take_another_and_never_span_two),
        SCENARIO_TEST(shares_cannot_starve_a_job_that_needs_the_whole_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
