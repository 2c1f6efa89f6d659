/* Scenarios of placement and failure. A trace names a job by its id, and a leaver's node with a "-". */
#include "tests/unit/scenario.h"

SCENARIO(each_strategy_places_a_gang_with_adjacent_ranks)
{

    add_nodes(sim, 3, 3);
    SUBMIT(.min_workers = 4, .strategy = STRATEGY_PACK);
    assert_trace("form 1 g1 on a a a b; ");
    simulation_finish(sim, 1);
    assert_trace("1 succeeded; ");

    SUBMIT(.min_workers = 5, .strategy = STRATEGY_SPREAD);
    assert_trace("form 2 g1 on c c a a b; ");
    SUBMIT(.min_workers = 3, .strategy = STRATEGY_STRICT_PACK);
    SUBMIT(.min_workers = 4, .strategy = STRATEGY_STRICT_SPREAD);
    assert_trace("");
    assert_explained(sim, 3, "all on one node, and there is room for 2 now");
    assert_explained(sim, 4, "even with nothing running the cluster's nodes have room for 3");
}

SCENARIO(labels_and_gpus_narrow_the_nodes)
{
    simulation_add_node(sim, 8, 0, "zone=x\n");
    simulation_add_node(sim, 8, 2, "zone=y\n");
    SUBMIT(KIND_COMMAND, .labels = "zone=y\n");
    SUBMIT(KIND_COMMAND, .min_workers = 2, .gpus = 1);
    SUBMIT(KIND_COMMAND, .gpus = 1);
    SUBMIT(KIND_COMMAND, .labels = "zone=z\n");
    assert_trace("start 1 on b; start 2 on b; start 2 on b; ");
    assert_explained(sim, 4, "the labels zone=z");
}

SCENARIO(priority_goes_first_then_age)
{
    add_nodes(sim, 1, 1);
    for (int i = 0; i < 4; i++)
        SUBMIT(KIND_COMMAND, .priority = i == 3);
    static const uint32_t order[] = {1, 4, 2};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        simulation_settle(sim);
        simulation_finish(sim, order[i]);
    }
    assert_trace(
        "start 1 on a; start 4 on a; 1 succeeded; start 2 on a; 4 succeeded; start 3 on a; 2 succeeded; ");
}

SCENARIO(backfill_cannot_starve_a_large_job)
{
    add_nodes(sim, 1, 4);
    SUBMIT(KIND_COMMAND, .min_workers = 1, .cpus = 2);
    SUBMIT(KIND_COMMAND, .min_workers = 1, .cpus = 4);
    SUBMIT(.kind = KIND_COMMAND);
    assert_trace("start 1 on a; start 3 on a; ");

    simulation_finish(sim, 1);
    assert_trace("1 succeeded; ");
    SUBMIT(.kind = KIND_COMMAND);
    assert_explained(sim, 4, "job 2 goes first");
    simulation_finish(sim, 3);
    assert_trace("start 2 on a; 3 succeeded; ");
}

SCENARIO(a_failure_on_the_way_to_a_pause_aborts_only_that_generation)
{
    add_nodes(sim, 1, 3);
    SUBMIT(.min_workers = 1, .max_workers = 3);
    assert_trace("form 1 g1 on a a a; ");
    const struct core_job *job = core_job(&sim->core, 1);
    SEND(EVENT_JOB_SCALED, .job = 1, .number = 2);
    assert_int_equal(job->paused, 1);

    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = job->workers[0]->id, .text = "",
         .status = STATUS_INTERRUPTED, .call = CALL_TRAIN, .generation = 1);
    assert_int_equal(job->aborted, 0);
    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = job->workers[1]->id, .text = "", .status = STATUS_BROKEN,
         .call = CALL_TRAIN, .generation = 1);
    assert_int_equal(job->aborted, 1);
    assert_trace("form 1 g2 on a a -a; ");
}

SCENARIO(losing_a_node_regroups_once_and_a_new_one_is_used)
{
    add_nodes(sim, 2, 2);
    SUBMIT(.min_workers = 2, .max_workers = 4, .max_restarts = 1);
    assert_trace("form 1 g1 on a a b b; ");
    SEND(EVENT_NODE_LOST, .node = 1);
    assert_trace("form 1 g2 on a a; ");
    add_nodes(sim, 1, 3);
    assert_trace("form 1 g3 on a a c c; ");
}

SCENARIO(a_broken_group_loses_all_workers_of_a_disconnected_node_at_once)
{
    add_nodes(sim, 2, 2);
    SUBMIT(.max_workers = 4, .max_restarts = 1);
    assert_trace("form 1 g1 on a a b b; ");

    SEND(EVENT_NODE_DISCONNECTED, .node = 0);
    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = 2, .call = CALL_TRAIN, .generation = 1,
         .status = STATUS_BROKEN, .text = "lost a peer");
    assert_trace("form 1 g2 on b b; ");
}

SCENARIO(below_its_minimum_a_job_waits_with_its_state)
{
    add_nodes(sim, 2, 1);
    SUBMIT(.min_workers = 2, .max_restarts = 1);
    assert_trace("form 1 g1 on a b; ");
    simulation_pass_time(sim, 10000, 0);
    assert_null(core_job(&sim->core, 1)->cause);
    simulation_pass_time(sim, 1000, 0);
    assert_trace("");
    assert_explained(sim, 1, "waiting for workers, with its state kept");
    add_nodes(sim, 1, 1);
    assert_trace("form 1 g2 on c b; ");
}

SCENARIO(a_failure_that_repeats_ends_the_job)
{
    add_nodes(sim, 1, 1);
    SUBMIT(.max_restarts = 1);
    for (int64_t step = 1; step <= 4; step++) {
        simulation_settle(sim);
        SEND(EVENT_JOB_STEPPED, .job = 1, .number = step < 4 ? step : 3);
        kill_worker(sim, 1, 0);
    }
    assert_int_equal(sim->endings[0], JOB_FAILED);
    assert_string_equal(sim->last_error.data,
                        "rank 0 was killed; that is failure 2 in a row, and 1 restart is allowed");
}

SCENARIO(a_broken_group_waits_for_reports_that_the_scheduler_has_queued)
{
    add_nodes(sim, 1, 2);
    SUBMIT(.min_workers = 2);
    assert_trace("form 1 g1 on a a; ");
    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = 0, .text = "a peer is gone", .status = STATUS_BROKEN,
         .call = CALL_TRAIN, .generation = 1);
    for (int i = 0; i < 10; i++) {
        simulation_pass_time(sim, 500, ALL_HEARD);
        SEND(EVENT_WORKER_HEARD, .job = 1, .worker = 1, .has_queued_reports = true);
    }

    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = 1, .text = "the real cause", .status = STATUS_FAILED,
         .call = CALL_TRAIN, .generation = 1);
    assert_trace("1 failed; ");
    assert_string_equal(sim->last_error.data, "rank 1: the real cause");
}

SCENARIO(scaling_and_draining_keep_the_leavers_until_the_group_has_formed)
{
    add_nodes(sim, 3, 1);
    SUBMIT(.max_workers = 3);
    assert_trace("form 1 g1 on a b c; ");
    SEND(EVENT_JOB_SCALED, .job = 1, .number = 2);
    assert_trace("form 1 g2 on a b -c; ");
    SEND(EVENT_NODE_DRAINED, .node = 0, .number = DRAIN_ASKED);
    assert_trace("form 1 g3 on c b -a; ");
    assert_null(sim->core.nodes[0].workers);
}

SCENARIO(a_higher_priority_shrinks_elastic_jobs_before_it_evicts_any)
{
    add_nodes(sim, 1, 5);
    SUBMIT(.min_workers = 2);
    SUBMIT(.max_workers = 3);
    assert_trace("form 1 g1 on a a; form 2 g1 on a a a; ");
    SUBMIT(KIND_COMMAND, .cpus = 2, .priority = 1);
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_trace("form 2 g2 on a -a -a; start 3 on a; ");

    SUBMIT(KIND_COMMAND, .cpus = 3, .priority = 1);
    simulation_pass_time(sim, 500, ALL_HEARD);
    assert_trace("start 4 on a; ");
    assert_int_equal(core_job(&sim->core, 1)->state, JOB_QUEUED);
    simulation_finish(sim, 4);
    assert_trace("4 succeeded; form 1 g2 on a a; form 2 g3 on a; ");
}

SCENARIO(a_commands_first_failure_is_its_cause_and_its_resources_wait_for_the_rest)
{
    add_nodes(sim, 1, 2);
    SUBMIT(KIND_COMMAND, .min_workers = 2);
    SUBMIT(KIND_COMMAND, .cpus = 2);
    assert_trace("start 1 on a; start 1 on a; ");
    kill_worker(sim, 1, 1);
    assert_int_equal(core_job(&sim->core, 2)->state, JOB_QUEUED);
    kill_worker(sim, 1, 0);
    assert_trace("start 2 on a; 1 failed; ");
    assert_string_equal(sim->last_error.data, "rank 1 was killed");
}

static void end_rank(struct simulation *sim, int kind, uint32_t job, size_t index)
{
    SEND(kind, .job = job, .worker = core_job(&sim->core, job)->workers[index]->id, .text = "");
}

SCENARIO(a_command_that_grows_keeps_rank_0_where_it_was)
{
    add_nodes(sim, 1, 1);
    SUBMIT(KIND_COMMAND, .max_workers = 4);
    assert_trace("start 1 on a; ");
    add_nodes(sim, 1, 3);
    assert_trace("start 1 on a; start 1 on b; start 1 on b; start 1 on b; ");
}

SCENARIO(a_command_that_has_finished_is_not_run_again_when_its_node_leaves)
{
    add_nodes(sim, 2, 1);
    SUBMIT(KIND_COMMAND, .max_restarts = 3);
    assert_trace("start 1 on a; ");
    end_rank(sim, EVENT_WORKER_FINISHED, 1, 0);
    assert_trace("");
    SEND(EVENT_NODE_DRAINED, .node = 0, .number = DRAIN_SHUTDOWN);
    end_rank(sim, EVENT_WORKER_EXITED, 1, 0);
    assert_trace("1 succeeded; ");
}

static void attach(struct simulation *sim, uint32_t worker)
{
    SEND(EVENT_WORKER_ATTACHED, .job = 1, .worker = worker,
         .demand = {.timeout_ms = 10000, .stop_timeout_ms = 30000, .max_restarts = 1});
    SEND(EVENT_WORKER_CONNECTED, .job = 1, .worker = worker);
}

static void end_training(struct simulation *sim, uint32_t worker, bool is_main)
{
    SEND(EVENT_WORKER_REPLIED, .job = 1, .worker = worker, .call = CALL_TRAIN,
         .generation = core_job(&sim->core, 1)->generation, .is_main = is_main);
}

static void exit_program(struct simulation *sim, uint32_t worker, int code)
{
    SEND(code ? EVENT_WORKER_ENDED : EVENT_WORKER_FINISHED, .job = 1, .worker = worker, .number = code,
         .text = code ? "was killed" : "");
    SEND(EVENT_WORKER_EXITED, .job = 1, .worker = worker, .text = "");
}

/* Ticks in which only the one node is heard. */
static void pass_without_heartbeats(struct simulation *sim, int64_t milliseconds)
{
    for (int64_t end = sim->now + milliseconds; sim->now < end; sim->now += 500) {
        SEND(EVENT_NODE_HEARD, .node = 0);
        SEND(.kind = EVENT_TICK);
    }
}

SCENARIO(programs_take_their_time_before_they_attach_and_after_training)
{
    add_nodes(sim, 1, 2);
    SUBMIT(KIND_COMMAND, .min_workers = 2);
    assert_trace("start 1 on a; start 1 on a; ");
    attach(sim, 0);
    for (int i = 0; i < 100; i++) {
        pass_without_heartbeats(sim, 5000);
        SEND(EVENT_WORKER_HEARD, .job = 1, .worker = 0);
    }
    attach(sim, 1);
    assert_trace("form 1 g1 on a a; ");

    end_training(sim, 0, true);
    end_training(sim, 1, false);
    exit_program(sim, 1, 0);
    pass_without_heartbeats(sim, 500000);
    assert_trace("");
    exit_program(sim, 0, 0);
    assert_trace("1 succeeded; ");
}

SCENARIO(a_newcomer_is_stopped_when_the_programs_end)
{
    add_nodes(sim, 1, 1);
    SUBMIT(KIND_COMMAND, .max_workers = 2);
    assert_trace("start 1 on a; ");
    attach(sim, 0);
    assert_trace("form 1 g1 on a; ");
    add_nodes(sim, 1, 1);
    assert_trace("start 1 on b; ");

    end_training(sim, 0, true);
    exit_program(sim, 0, 0);
    assert_trace("1 succeeded; ");
}

SCENARIO(one_worker_repeats_a_programs_end_while_restarts_are_allowed)
{
    add_nodes(sim, 1, 2);
    SUBMIT(KIND_COMMAND, .min_workers = 2);
    simulation_settle(sim);
    attach(sim, 0);
    attach(sim, 1);
    assert_trace("start 1 on a; start 1 on a; form 1 g1 on a a; ");

    end_training(sim, 0, true);
    end_training(sim, 1, false);
    exit_program(sim, 1, 0);
    exit_program(sim, 0, 137);
    SEND(EVENT_JOB_SCALED, .job = 1, .number = 2);
    assert_trace("start 1 on a; ");
    attach(sim, 2);
    assert_trace("form 1 g2 on a; ");

    end_training(sim, 2, true);
    exit_program(sim, 2, 137);
    assert_trace("1 failed; ");
    assert_contains(text_string(&sim->last_error), "rank 0 was killed before the program's end was run");
}

static bool holds_cpus(struct simulation *sim, enum event_kind change, uint32_t job)
{
    SEND(change, .job = job);
    return !core_job(&sim->core, job)->workers[0]->has_released_cpus;
}

SCENARIO(parts_of_a_cpu_add_up_exactly)
{
    add_nodes(sim, 1, 1);
    struct demand quarter = {KIND_ACTOR, 1, 1, .cpus = 0.25};
    assert_int_equal(core_count_room(&sim->core, &quarter), 4);
    for (int i = 0; i < 3; i++)
        SUBMIT(KIND_ACTOR, .cpus = 0.375);
    assert_explained(sim, 3, "0.375 CPUs, and there is room for 0 now");
    assert_int_equal(core_count_room(&sim->core, &quarter), 1);
}

SCENARIO(an_actor_that_has_released_its_cpus_takes_them_only_when_they_are_free)
{
    add_nodes(sim, 1, 1);
    SUBMIT(KIND_ACTOR, .cpus = 1);
    SUBMIT(KIND_COMMAND, .cpus = 1);
    assert_false(holds_cpus(sim, EVENT_CPUS_RELEASED, 1));
    assert_int_equal(core_job(&sim->core, 2)->state, JOB_RUNNING);
    assert_false(holds_cpus(sim, EVENT_CPUS_WANTED, 1));

    simulation_settle(sim);
    simulation_finish(sim, 2);
    simulation_settle(sim);
    assert_true(holds_cpus(sim, EVENT_CPUS_WANTED, 1));
    assert_true(sim->core.nodes[0].free_cpus == 0);
}

SCENARIO(actors_that_take_turns_at_releasing_cannot_starve_a_large_job)
{
    add_nodes(sim, 1, 2);
    SUBMIT(KIND_ACTOR, .cpus = 1);
    SUBMIT(KIND_ACTOR, .cpus = 1);
    SUBMIT(KIND_COMMAND, .cpus = 2);
    holds_cpus(sim, EVENT_CPUS_RELEASED, 1);
    assert_true(holds_cpus(sim, EVENT_CPUS_WANTED, 1));
    holds_cpus(sim, EVENT_CPUS_RELEASED, 2);
    assert_false(holds_cpus(sim, EVENT_CPUS_WANTED, 2));
    holds_cpus(sim, EVENT_CPUS_RELEASED, 1);
    assert_int_equal(core_job(&sim->core, 3)->state, JOB_RUNNING);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENARIO_TEST(each_strategy_places_a_gang_with_adjacent_ranks),
        SCENARIO_TEST(labels_and_gpus_narrow_the_nodes),
        SCENARIO_TEST(priority_goes_first_then_age),
        SCENARIO_TEST(backfill_cannot_starve_a_large_job),
        SCENARIO_TEST(a_failure_on_the_way_to_a_pause_aborts_only_that_generation),
        SCENARIO_TEST(losing_a_node_regroups_once_and_a_new_one_is_used),
        SCENARIO_TEST(a_broken_group_loses_all_workers_of_a_disconnected_node_at_once),
        SCENARIO_TEST(below_its_minimum_a_job_waits_with_its_state),
        SCENARIO_TEST(a_failure_that_repeats_ends_the_job),
        SCENARIO_TEST(a_broken_group_waits_for_reports_that_the_scheduler_has_queued),
        SCENARIO_TEST(scaling_and_draining_keep_the_leavers_until_the_group_has_formed),
        SCENARIO_TEST(a_higher_priority_shrinks_elastic_jobs_before_it_evicts_any),
        SCENARIO_TEST(a_commands_first_failure_is_its_cause_and_its_resources_wait_for_the_rest),
        SCENARIO_TEST(a_command_that_grows_keeps_rank_0_where_it_was),
        SCENARIO_TEST(a_command_that_has_finished_is_not_run_again_when_its_node_leaves),
        SCENARIO_TEST(programs_take_their_time_before_they_attach_and_after_training),
        SCENARIO_TEST(a_newcomer_is_stopped_when_the_programs_end),
        SCENARIO_TEST(one_worker_repeats_a_programs_end_while_restarts_are_allowed),
        SCENARIO_TEST(parts_of_a_cpu_add_up_exactly),
        SCENARIO_TEST(an_actor_that_has_released_its_cpus_takes_them_only_when_they_are_free),
        SCENARIO_TEST(actors_that_take_turns_at_releasing_cannot_starve_a_large_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
