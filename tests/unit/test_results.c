/* Which of the workers' records reach events.jsonl. */
#include "tests/unit/unit.h"

#include "base/file.h"
#include "scheduler/storage/results.h"

static void restore_group(struct results *results, uint64_t generation)
{
    GroupReady ready = GROUP_READY__INIT;
    ready.generation = generation;
    ready.is_restored = true;
    results_note_group(results, &ready);
}

static bool takes_first_step(struct results *results)
{
    StepRecord step = STEP_RECORD__INIT;
    step.step = 1;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_STEP;
    record.step = &step;
    record.number = 1 << OUTPUT_RECORD_STEP_SHIFT | 1;

    size_t before = results_size(results->folder, JOURNAL_EVENTS);
    assert_int_equal(results_add_records(results, (Record *[]){&record}, 1, &(struct error){0}), STATUS_OK);
    return results_size(results->folder, JOURNAL_EVENTS) > before;
}

TEST(a_step_that_overtakes_the_first_groups_report_is_repeated_only_after_a_rollback)
{
    struct results results = {.folder = path_join(path_temporary(), "troupe-test-XXXXXX")};
    assert_non_null(mkdtemp(results.folder));
    assert_true(takes_first_step(&results));

    restore_group(&results, 1);
    assert_false(takes_first_step(&results));
    restore_group(&results, 2);
    assert_true(takes_first_step(&results));

    path_remove(results.folder);
    free(results.folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_that_overtakes_the_first_groups_report_is_repeated_only_after_a_rollback),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
