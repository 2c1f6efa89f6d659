/* Scenarios of bad nodes, stalls and partitions. Job 0 in a trace stands for all jobs. */
#include "scheduler/core/capacity.h"
#include "tests/unit/scenario.h"

enum { STALL_MS = 60000 };

static const struct core_worker *worker_on(const struct simulation *sim, char node)
{
    const struct core_worker *worker = sim->core.nodes[node - 'a'].workers;
    assert_non_null(worker);
    return worker;
}

/* About the newest worker on that node. */
static void send_from(struct simulation *sim, char node, struct event event)
{
    const struct core_worker *worker = worker_on(sim, node);
    event.job = worker->job->id;
    event.worker = worker->id;
    event.generation = worker->job->generation;
    simulate(sim, event);
}

static void fail_on(struct simulation *sim, char node, const char *error)
{
    send_from(
        sim, node,
        (struct event){EVENT_WORKER_REPLIED, .text = error, .status = STATUS_FAILED, .call = CALL_TRAIN});
}

static void crash_on(struct simulation *sim, char node)
{
    send_from(sim, node, (struct event){EVENT_WORKER_EXITED, .text = "was killed"});
    simulation_settle(sim);
}

static void take_steps(struct simulation *sim, int64_t count)
{
    SEND(EVENT_JOB_STEPPED, .job = 1, .number = core_job(&sim->core, 1)->step + count);
}

/* `activities` has a letter for each node's worker: idle, computing, transferring, waiting or done. */
static void spend(struct simulation *sim, int64_t milliseconds, const char *activities)
{
    static const char letters[] = "?ictwd";
    for (int64_t end = sim->now + milliseconds; sim->now < end && sim->trace.length == 0;) {
        for (int node = 0; activities[node]; node++)
            send_from(
                sim, (char)('a' + node),
                (struct event){EVENT_WORKER_HEARD, .activity = strchr(letters, activities[node]) - letters});
        simulation_pass_time(sim, 500, ALL_HEARD);
    }
}

static void start_on_three_nodes(struct simulation *sim, uint32_t min_workers)
{
    add_nodes(sim, 3, 1);
    SUBMIT(.min_workers = min_workers, .max_workers = 3, .max_restarts = 3, .stall_timeout_ms = STALL_MS);
    assert_trace("form 1 g1 on a b c; ");
}

SCENARIO(the_back_off_doubles_up_to_a_limit_and_a_healthy_spell_resets_it)
{
    add_nodes(sim, 3, 1);
    SUBMIT(.min_workers = 2, .max_workers = 3);
    simulation_settle(sim);
    static const int64_t seconds[] = {10, 20, 40, 80, 160, 320, 600, 600};
    for (size_t i = 0; i < COUNT_OF(seconds); i++) {
        take_steps(sim, 100);
        fail_on(sim, 'c', "no such file");
        simulation_settle(sim);
        simulation_pass_time(sim, 1000 * seconds[i] - 500, ALL_HEARD);
        assert_null(sim->core.nodes[2].workers);
        simulation_pass_time(sim, 500, ALL_HEARD);
        simulation_settle(sim);
    }

    simulation_pass_time(sim, 301000, ALL_HEARD);
    text_free(&sim->trace);
    fail_on(sim, 'c', "no such file");
    assert_trace("1 avoids c for 10s; form 1 g18 on a b; ");
}

SCENARIO(a_hardware_error_is_the_jobs_only_if_it_follows_one_step)
{
    add_nodes(sim, 5, 1);
    SUBMIT(.min_workers = 1, .max_workers = 5);
    simulation_settle(sim);
    for (char node = 'a'; node != 'd'; node++) {
        take_steps(sim, 100);
        fail_on(sim, node, "CUDA error 1");
        simulation_settle(sim);
    }
    fail_on(sim, 'd', "CUDA error 2");
    SEND(EVENT_NODE_CLEARED, .node = 0);
    simulation_settle(sim);
    text_free(&sim->trace);

    fail_on(sim, 'e', "CUDA error 3");
    assert_trace("1 failed; ");
    assert_string_equal(text_string(&sim->last_error), "rank 0: CUDA error 3 (on node e)");
}

SCENARIO(an_error_that_comes_again_but_for_its_paths_is_the_jobs)
{
    start_on_three_nodes(sim, 1);
    fail_on(sim, 'a', "no such file: '/work-a/tmpxk/model' (at train.py:7)");
    assert_trace("1 avoids a for 10s; form 1 g2 on b c; ");
    take_steps(sim, 100);
    fail_on(sim, 'b', "no such file: '/work-b/tmpqr/model' (at train.py:7)");
    assert_trace("1 failed; ");
}

SCENARIO(a_bad_sample_that_each_replacement_gets_does_not_tour_the_cluster)
{
    add_nodes(sim, 8, 1);
    SUBMIT(.min_workers = 2);
    simulation_settle(sim);
    take_steps(sim, 100);
    for (int i = 0; i < 3; i++) {
        fail_on(sim, (char)('a' + core_job(&sim->core, 1)->workers[1]->node), "bad sample");
        simulation_settle(sim);
    }
    assert_int_equal(sim->endings[0], JOB_FAILED);
}

SCENARIO(a_job_waits_for_a_healthy_node_that_is_busy)
{
    add_nodes(sim, 2, 1);
    SUBMIT(.kind = KIND_COMMAND);
    SUBMIT(.kind = KIND_TRAINING);
    assert_trace("start 1 on a; form 2 g1 on b; ");
    fail_on(sim, 'b', "no such file");
    assert_trace("2 avoids b for 10s; ");
    assert_explained(sim, 2, "there is room for 0 now; it avoids node b");
    simulation_finish(sim, 1);
    assert_trace("1 succeeded; form 2 g2 on a; ");
}

SCENARIO(survivors_that_are_too_few_outlast_a_node_that_is_known_to_be_bad)
{
    start_on_three_nodes(sim, 2);
    fail_on(sim, 'c', "no such file");
    simulation_settle(sim);
    take_steps(sim, 100);
    SEND(EVENT_NODE_LOST, .node = 1);
    simulation_pass_time(sim, 10000, ALL_HEARD);
    text_free(&sim->trace);

    send_from(sim, 'c',
              (struct event){EVENT_WORKER_REPLIED, .text = "no such file", .status = STATUS_INVALID,
                             .call = CALL_PREPARE});
    assert_trace("1 avoids c for 20s; ");
    assert_explained(sim, 1, "with its state kept");
}

SCENARIO(kills_on_all_nodes_alike_single_out_none)
{
    start_on_three_nodes(sim, 1);
    for (int i = 0; i < 30; i++) {
        take_steps(sim, 100);
        crash_on(sim, (char)('a' + i % 3));
    }
    assert_null(strstr(text_string(&sim->trace), "avoids"));
}

SCENARIO(a_job_that_crashes_everywhere_fails)
{
    add_nodes(sim, 6, 1);
    SUBMIT(.max_restarts = 3);
    simulation_settle(sim);
    for (int i = 0; i < 4; i++) {
        kill_worker(sim, 1, 0);
        simulation_settle(sim);
    }
    assert_contains(text_string(&sim->last_error), "that is failure 4 in a row");
}

SCENARIO(wrong_jobs_cannot_empty_the_cluster)
{
    add_nodes(sim, 4, 1);
    for (uint32_t job = 1; job <= 40; job++) {
        SUBMIT(.kind = KIND_COMMAND);
        simulation_settle(sim);
        kill_worker(sim, job, 0);
    }
    size_t avoided = 0;
    for (size_t node = 0; node < 4; node++)
        avoided += sim->core.nodes[node].record.avoided_until > 0;
    assert_int_equal(avoided, 1);

    uint32_t wide = SUBMIT(KIND_COMMAND, .min_workers = 4);
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_int_equal(core_job(&sim->core, wide)->state, JOB_RUNNING);
}

SCENARIO(an_array_is_kept_off_a_node_only_until_it_fails_on_another)
{
    add_nodes(sim, 1, 1); /* the better fit */
    add_nodes(sim, 1, 2);
    for (uint32_t job = 1; job <= 12; job++) {
        SUBMIT(KIND_COMMAND, .array = 1);
        simulation_settle(sim);
        kill_worker(sim, job, 0);
        assert_int_equal(sim->core.nodes[0].record.avoided_until || sim->core.nodes[1].record.avoided_until,
                         job == 3);
    }
}

SCENARIO(a_process_that_cannot_be_killed_is_given_up)
{
    add_nodes(sim, 1, 1);
    SUBMIT(.kind = KIND_COMMAND);
    assert_trace("start 1 on a; ");
    SEND(EVENT_JOB_CANCELLED, .job = 1, .text = "cancelled", .number = 5000);
    sim->answer_count = 0;
    simulation_pass_time(sim, 5000 + CORE_UNKILLABLE_MS, ALL_HEARD);
    assert_trace("");
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_trace("0 avoids a for 30s; 1 cancelled; ");
}

SCENARIO(each_sign_of_a_stall_shortens_the_time_that_a_worker_has)
{
    static const struct {
        const char *activities;
        int64_t timeouts; /* 0 for never */
        const char *cause;
    } cases[] = {
        {"wiw", 1, "rank 1 was stuck for 60s"},
        {"wcw", 6, "rank 1 kept the others waiting for 360s"},
        {"cic", 6, "rank 1 was stuck for 360s"},
        {"ccc", 0, NULL},
        {"wtw", 36, "rank 1 kept the others waiting for 2160s"},
        {"dcd", 0, NULL},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        simulation_free(sim);
        *sim = (struct simulation){0};
        start_on_three_nodes(sim, 2);
        spend(sim, 40 * STALL_MS, cases[i].activities);
        assert_int_equal(sim->now / STALL_MS, cases[i].timeouts ? cases[i].timeouts : 40);
        if (cases[i].cause)
            assert_contains(core_job(&sim->core, 1)->cause, cases[i].cause);
        assert_trace(cases[i].cause ? "1 avoids b for 60s; form 1 g2 on a c; " : "");
    }
}

SCENARIO(a_worker_whose_gpu_fails_is_replaced_on_another_gpu)
{
    simulation_add_node(sim, 4, 3, "");
    SUBMIT(.min_workers = 2, .max_workers = 2, .gpus = 1, .max_restarts = 1);
    assert_trace("form 1 g1 on a a; ");
    assert_int_equal(worker_on(sim, 'a')->gpus, 2);

    send_from(sim, 'a',
              (struct event){EVENT_WORKER_REPLIED, .text = "ECC", .status = STATUS_DEVICE_FAULT,
                             .call = CALL_TRAIN});
    simulation_settle(sim);
    assert_int_equal(core_job(&sim->core, 1)->generation, 2);
    assert_int_equal(worker_on(sim, 'a')->gpus, 4);

    assert_int_equal(choose_gpus(&sim->core.nodes[0], 7, 2), 5);
    assert_int_equal(choose_gpus(&sim->core.nodes[0], 6, 2), 6);
}

SCENARIO(a_fault_of_rank_0s_gpu_after_the_last_step_fails_no_job)
{
    start_on_three_nodes(sim, 2);
    take_steps(sim, 100);
    send_from(sim, 'a',
              (struct event){EVENT_WORKER_REPLIED, .text = "ECC", .status = STATUS_DEVICE_FAULT,
                             .call = CALL_TRAIN});
    simulation_settle(sim);
    simulation_finish(sim, 1);
    simulation_settle(sim);
    assert_int_equal(sim->endings[0], JOB_SUCCEEDED);
}

SCENARIO(a_second_error_from_the_node_that_a_job_is_leaving_does_not_fail_it)
{
    simulation_add_node(sim, 2, 0, "");
    simulation_add_node(sim, 3, 0, "");
    SUBMIT(.min_workers = 2, .max_workers = 2, .strategy = STRATEGY_STRICT_PACK);
    while (core_job(&sim->core, 1)->workers[1]->state != WORKER_STARTED)
        simulation_answer(sim, 0);

    for (size_t i = 0; i < 2; i++)
        SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = core_job(&sim->core, 1)->workers[i]->id,
             .text = "no such file", .status = STATUS_INVALID, .call = CALL_PREPARE);
    assert_trace("1 avoids a for 10s; form 1 g1 on b b; ");
}

SCENARIO(workers_that_all_wait_regroup)
{
    start_on_three_nodes(sim, 2);
    spend(sim, 6 * STALL_MS + 2000, "www");
    assert_trace("form 1 g2 on a b c; ");
}

SCENARIO(a_program_that_never_attaches_is_left_behind_and_then_replaced)
{
    add_nodes(sim, 3, 1);
    struct demand demand = {.timeout_ms = 10000, .stall_timeout_ms = STALL_MS, .max_restarts = 3};
    SUBMIT(KIND_COMMAND, .min_workers = 2, .max_workers = 3);
    assert_trace("start 1 on a; start 1 on b; start 1 on c; ");
    simulation_pass_time(sim, 10 * STALL_MS, ALL_HEARD);
    for (char node = 'a'; node != 'c'; node++) {
        send_from(sim, node, (struct event){EVENT_WORKER_ATTACHED, .demand = demand});
        send_from(sim, node, (struct event){.kind = EVENT_WORKER_CONNECTED});
    }
    assert_trace("");

    simulation_pass_time(sim, STALL_MS + 500, ALL_HEARD);
    assert_trace("form 1 g1 on a b; ");
    spend(sim, 6 * STALL_MS, "cc");
    assert_trace("1 avoids c for 60s; ");
}

static void cut_off(struct simulation *sim, char node, uint32_t from_rank)
{
    send_from(sim, node,
              (struct event){EVENT_WORKER_REPLIED, .text = "cannot connect", .status = STATUS_BROKEN,
                             .call = CALL_TRAIN, .unreachable = &from_rank, .unreachable_count = 1});
}

SCENARIO(of_two_that_cannot_connect_the_one_that_fails_with_the_next_peer_too_goes)
{
    add_nodes(sim, 3, 1);
    SUBMIT(.min_workers = 2, .max_restarts = 3);
    assert_trace("form 1 g1 on a b; ");
    cut_off(sim, 'a', 1);
    simulation_pass_time(sim, 1500, ALL_HEARD);
    while (core_job(&sim->core, 1)->phase != GROUP_FORMING)
        simulation_answer(sim, 0);
    sim->answer_count = 0; /* it does not form */
    assert_trace("1 avoids b for 60s; form 1 g2 on a c; ");

    cut_off(sim, 'c', 0);
    simulation_pass_time(sim, 2000, ALL_HEARD);
    assert_trace("1 avoids a for 60s; form 1 g3 on b c; ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO_TEST(the_back_off_doubles_up_to_a_limit_and_a_healthy_spell_resets_it),
        SCENARIO_TEST(a_hardware_error_is_the_jobs_only_if_it_follows_one_step),
        SCENARIO_TEST(an_error_that_comes_again_but_for_its_paths_is_the_jobs),
        SCENARIO_TEST(a_bad_sample_that_each_replacement_gets_does_not_tour_the_cluster),
        SCENARIO_TEST(a_job_waits_for_a_healthy_node_that_is_busy),
        SCENARIO_TEST(survivors_that_are_too_few_outlast_a_node_that_is_known_to_be_bad),
        SCENARIO_TEST(kills_on_all_nodes_alike_single_out_none),
        SCENARIO_TEST(a_job_that_crashes_everywhere_fails),
        SCENARIO_TEST(wrong_jobs_cannot_empty_the_cluster),
        SCENARIO_TEST(an_array_is_kept_off_a_node_only_until_it_fails_on_another),
        SCENARIO_TEST(a_process_that_cannot_be_killed_is_given_up),
        SCENARIO_TEST(each_sign_of_a_stall_shortens_the_time_that_a_worker_has),
        SCENARIO_TEST(a_worker_whose_gpu_fails_is_replaced_on_another_gpu),
        SCENARIO_TEST(a_fault_of_rank_0s_gpu_after_the_last_step_fails_no_job),
        SCENARIO_TEST(a_second_error_from_the_node_that_a_job_is_leaving_does_not_fail_it),
        SCENARIO_TEST(workers_that_all_wait_regroup),
        SCENARIO_TEST(a_program_that_never_attaches_is_left_behind_and_then_replaced),
        SCENARIO_TEST(of_two_that_cannot_connect_the_one_that_fails_with_the_next_peer_too_goes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
