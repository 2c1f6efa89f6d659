/* A loop of its own trains through the elastic engine, loses workers, and ends with the bytes of one process.
 */
#include "tests/unit/unit.h"

#include "tests/engine/job.h"
#include "tests/engine/own_model.h"

#include <stdio.h>

enum { STEP = 5 }; /* of most faults. One tensor's state first appears in it. */

/* In the order of own_loop.c. */
static const char *const step_points[] = {"begin",  "backward", "reduce",   "mirror",   "ballot", "voted",
                                          "update", "gather",   "gathered", "evaluate", "end"};

static const char *const recovery_points[] = {"listen",         "regroup",       "regroup-tally",
                                              "regroup-course", "regroup-open",  "regroup-move",
                                              "regroup-whole",  "regroup-commit"};

static const struct own_settings ways[] = {
    {STATE_IN_BLOCKS, .zero_stage = 1},     {STATE_IN_BLOCKS, .zero_stage = 2},
    {STATE_IN_BLOCKS, 1, .is_exact = true}, {STATE_IN_BLOCKS, .zero_stage = 0},
    {STATE_IN_ARRAYS, .zero_stage = 1},
};

enum { VARIANTS = COUNT_OF(ways) * 4 };

static struct job variant(size_t number, size_t workers, size_t mirrors)
{
    struct job job = {ways[number % COUNT_OF(ways)], number % 2 ? "gloo" : "shm", workers,
                      .replaces = number % 4 >= 2};
    job.settings.mirrors = mirrors;
    return job;
}

static void explain(const struct job *job, const char *why)
{
    print_error("%s: kind %d, stage %d, exact %d, %s, replaces %d\n", why, job->settings.kind,
                job->settings.zero_stage, job->settings.is_exact, job->backend, job->replaces);
    for (const struct fault *fault = job->faults; fault < job->faults + JOB_MAX_FAULTS && fault->point;
         fault++)
        print_error("  worker %zu, action %d, at %s of step %d\n", fault->worker, fault->action, fault->point,
                    (int)fault->step);
    fail();
}

/* Every fault happens, and every worker that is left ends with the same bytes. */
static const struct job_report *check(const struct job *job, size_t rollbacks)
{
    const struct job_report *report = job_run(job);
    if (*report->error)
        explain(job, report->error);
    for (size_t i = 0; i < JOB_MAX_FAULTS && job->faults[i].point; i++)
        if (!report->has_fired[i])
            explain(job, "a fault did not happen");
    if (report->rollbacks != rollbacks)
        explain(job, rollbacks ? "it did not roll back" : "it rolled back");

    struct own_result alone;
    own_loop_train_alone(job->settings.kind, &alone);
    const unsigned char *expected = (const void *)&alone;
    size_t finished = 0;
    for (size_t i = 0; i < JOB_MAX_WORKERS; i++) {
        const unsigned char *found = (const void *)&report->outcomes[i].result;
        finished += report->has_finished[i];
        if (report->has_finished[i] && memcmp(found, expected, sizeof alone) != 0)
            explain(job, "the bytes differ");
    }
    if (finished == 0 || finished != report->world_size)
        explain(job, "a worker did not finish");
    return report;
}

/* Runs the faults in `count` variants, which differ from one call to the next, or with TROUPE_TEST_ALL in
 * all. */
static void check_variants(size_t count, size_t workers, size_t mirrors, const struct fault *faults,
                           size_t kills)
{
    static size_t next;
    const char *is_all = getenv("TROUPE_TEST_ALL");
    for (size_t i = 0; i < (is_all && *is_all ? VARIANTS : count); i++) {
        struct job job = variant(next++ % VARIANTS, workers, mirrors);
        for (size_t j = 0; faults[j].point; j++)
            job.faults[j] = faults[j];
        assert_int_equal(check(&job, 0)->world_size, job.replaces ? workers : workers - kills);
    }
}

TEST(any_number_of_workers_gives_the_bytes_of_one_process)
{
    for (size_t workers = 1; workers <= 8; workers++)
        check_variants(3, workers, workers % 3, (struct fault[]){{0}}, 0);
}

TEST(each_block_is_kept_only_by_its_owner_and_mirror)
{
    struct job job = {ways[0], "shm", 5, .faults = {{1, "update", STEP, FAULT_KILL}}};
    job.settings.mirrors = 1;
    const struct job_report *report = check(&job, 0);
    size_t blocks = 0;
    for (size_t i = 0; i < job.workers; i++)
        blocks += report->outcomes[i].blocks;
    assert_int_equal(blocks, 2 * MODEL_TENSORS);
}

TEST(a_worker_is_lost_at_each_point_of_a_step)
{
    for (size_t i = 0; i < COUNT_OF(step_points); i++)
        for (size_t victim = 0; victim < 4; victim += 3)
            check_variants(3, 4, 1, (struct fault[]){{victim, step_points[i], STEP, FAULT_KILL}, {0}}, 1);
}

TEST(a_second_is_lost_during_the_recovery)
{
    for (size_t i = 0; i < COUNT_OF(step_points); i++) {
        for (size_t j = 0; j < COUNT_OF(recovery_points); j++) {
            size_t first = (i + j) % 5, second = (first + 1 + j % 4) % 5;
            check_variants(1, 5, 2,
                           (struct fault[]){{first, step_points[i], STEP, FAULT_KILL},
                                            {second, recovery_points[j], STEP - 1, FAULT_KILL},
                                            {0}},
                           2);
        }
    }
}

TEST(a_second_is_lost_while_it_stands_in_for_the_first)
{
    for (size_t number = 0; number < VARIANTS; number++) {
        struct job job = variant(number, 5, 2);
        job.faults[0] = (struct fault){1, "gathered", STEP, FAULT_KILL};
        job.faults[1] = (struct fault){2, "stand-in", STEP, FAULT_KILL};
        if (job.settings.zero_stage > 0)
            assert_int_equal(check(&job, 0)->world_size, job.replaces ? 5 : 3);
    }
}

TEST(a_newcomer_is_lost_as_it_enters)
{
    for (size_t j = 0; j < COUNT_OF(recovery_points); j++) {
        for (size_t i = 0; i < 2; i++) {
            struct job job = variant(2 * j + i, 4, 1);
            job.replaces = true;
            job.faults[0] = (struct fault){2, i ? "update" : "reduce", STEP, FAULT_KILL};
            job.faults[1] = (struct fault){4, recovery_points[j], 0, FAULT_KILL};
            assert_int_equal(check(&job, 0)->world_size, 4);
        }
    }
}

/* The victim dies just after a vote that some of the others then miss. If all do, nobody has passed it. */
TEST(survivors_that_missed_a_vote_are_given_its_tally)
{
    static const char *const votes[][2] = {
        {"the step", "voted"}, {"the gather", "evaluate"}, {"the evaluation", "end"}};
    for (size_t i = 0; i < COUNT_OF(votes); i++) {
        for (size_t missing = 1; missing <= 3; missing++) {
            struct job job = {0};
            for (size_t worker = 0; worker < missing; worker++)
                job.faults[worker] = (struct fault){worker, votes[i][0], STEP, FAULT_MISS_TALLY};
            job.faults[missing] = (struct fault){3, votes[i][1], STEP, FAULT_KILL};
            check_variants(3, 4, 1, job.faults, 1);
        }
    }
}

TEST(the_only_one_with_the_tally_is_lost_too)
{
    for (size_t j = 0; j < 3; j++)
        check_variants(3, 4, 2,
                       (struct fault[]){{0, "the step", STEP, FAULT_MISS_TALLY},
                                        {1, "the step", STEP, FAULT_MISS_TALLY},
                                        {2, "voted", STEP, FAULT_KILL},
                                        {3, recovery_points[j], STEP - 1, FAULT_KILL},
                                        {0}},
                       2);
}

TEST(a_survivor_misses_the_vote_that_ends_a_recovery)
{
    check_variants(VARIANTS, 5, 1,
                   (struct fault[]){{1, "update", STEP, FAULT_KILL},
                                    {0, "the vote that ends a regroup", STEP, FAULT_MISS_TALLY},
                                    {0}},
                   1);
}

TEST(workers_come_and_go_with_no_mirrors)
{
    for (size_t number = 0; number < VARIANTS / 2; number++) {
        struct job job = variant(number, 3, 0);
        job.faults[0] = (struct fault){1, "begin", 2, FAULT_GROW};
        job.faults[1] = (struct fault){0, "begin", STEP, FAULT_LEAVE};
        job.faults[2] = (struct fault){2, "begin", STEP + 2, FAULT_LEAVE};
        assert_int_equal(check(&job, 0)->world_size, 2);
    }
}

TEST(a_worker_is_lost_while_another_leaves)
{
    for (size_t i = 0; i < COUNT_OF(step_points); i++) {
        struct job job = variant(i, 5, 1);
        job.faults[0] = (struct fault){0, "begin", STEP, FAULT_LEAVE};
        job.faults[1] = (struct fault){3, step_points[i], STEP + (i < 5), FAULT_KILL};
        assert_int_equal(check(&job, 0)->world_size, job.replaces ? 4 : 3);
    }
}

TEST(with_every_copy_of_a_shard_gone_it_rolls_back)
{
    for (size_t number = 0; number < VARIANTS; number++) {
        bool has_checkpoint = number % 3 > 0;
        struct job job = variant(number, 4, 0);
        job.faults[0] = has_checkpoint ? (struct fault){2, "update", STEP + 1, FAULT_KILL_ONCE_CHECKPOINTED}
                                       : (struct fault){2, "reduce", 2, FAULT_KILL};
        bool is_sharded = job.settings.zero_stage > 0;
        assert_int_equal(check(&job, is_sharded)->rolled_back_to,
                         is_sharded && has_checkpoint ? OWN_CHECKPOINT_EVERY : 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_number_of_workers_gives_the_bytes_of_one_process),
        cmocka_unit_test(each_block_is_kept_only_by_its_owner_and_mirror),
        cmocka_unit_test(a_worker_is_lost_at_each_point_of_a_step),
        cmocka_unit_test(a_second_is_lost_during_the_recovery),
        cmocka_unit_test(a_second_is_lost_while_it_stands_in_for_the_first),
        cmocka_unit_test(a_newcomer_is_lost_as_it_enters),
        cmocka_unit_test(survivors_that_missed_a_vote_are_given_its_tally),
        cmocka_unit_test(the_only_one_with_the_tally_is_lost_too),
        cmocka_unit_test(a_survivor_misses_the_vote_that_ends_a_recovery),
        cmocka_unit_test(workers_come_and_go_with_no_mirrors),
        cmocka_unit_test(a_worker_is_lost_while_another_leaves),
        cmocka_unit_test(with_every_copy_of_a_shard_gone_it_rolls_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
