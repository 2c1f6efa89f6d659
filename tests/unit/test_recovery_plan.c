/* What to do after a failure, on traces. A member is written as what it reports, and a plan as what it says.
 */
#include "tests/unit/unit.h"

#include "rpc/proto/message.h"
#include "worker/elastic/recovery_plan.h"

#include <troupe/matrix.h>

#include <inttypes.h>
#include <stdio.h>

static const struct tensor_entry entries[] = {
    {"a", .count = 60}, {"b", .count = 50}, {"c", .count = 40}, {"d", .count = 30}, {"e", .count = 7}};

static struct sharding sharding_of(enum state_kind kind, size_t mirrors)
{
    return (struct sharding){
        {entries, COUNT_OF(entries)}, kind, .zero_stage = 1, .mirrors = mirrors, .precision = TROUPE_FLOAT32};
}

static void add_held(Endpoint *endpoint, uint64_t generation, size_t rank, size_t world_size)
{
    HeldShards *held = *MESSAGE_APPEND(endpoint, held) = message_create(&held_shards__descriptor);
    held->generation = generation;
    held->rank = (uint32_t)rank;
    held->nodes = memory_new(held->n_nodes = world_size, sizeof *held->nodes);
}

/* "g1:2/4" holds rank 2's shards of generation 1, which had 4 workers. "at5" and "past5" are boundaries, "v9"
 * is the votes passed, "voting" a ballot cast, "calls3" the hook calls done, and "cut" the next one cut
 * short. */
static void read_word(char *word, Endpoint *endpoint)
{
    Progress *progress = endpoint->progress;
    char *digits = word + strcspn(word, "0123456789"), *end;
    uint64_t number = strtoull(digits, &end, 10);
    *digits = '\0';
    if (strcmp(word, "g") == 0) {
        size_t rank = strtoul(end + 1, &end, 10);
        add_held(endpoint, number, rank, strtoul(end + 1, NULL, 10));
    } else if (strcmp(word, "at") == 0 || strcmp(word, "past") == 0) {
        progress->place = *word == 'a' ? PROGRESS__PLACE__AT_BOUNDARY : PROGRESS__PLACE__PAST_BOUNDARY;
        progress->boundary = number;
    } else if (strcmp(word, "v") == 0) {
        progress->votes = number;
    } else if (strcmp(word, "calls") == 0) {
        progress->calls_done = number;
    } else {
        assert_true(!strcmp(word, "voting") || !strcmp(word, "cut") || !strcmp(word, "new"));
        progress->is_voting |= *word == 'v';
        progress->was_cut_short |= *word == 'c';
    }
}

static Endpoint *add_member(Members *members)
{
    Endpoint *endpoint = *MESSAGE_APPEND(members, endpoints) = message_create(&endpoint__descriptor);
    endpoint->progress = message_create(&progress__descriptor);
    return endpoint;
}

static Members *read_members(const char *text)
{
    Members *members = message_create(&members__descriptor);
    char *copy = string_copy(text), *rest = copy;
    for (char *member; (member = strsep(&rest, ";"));) {
        Endpoint *endpoint = add_member(members);
        for (char *word; (word = strsep(&member, " "));)
            if (*word)
                read_word(word, endpoint);
    }
    free(copy);
    return members;
}

static void write_plan(const struct recovery_plan *plan, size_t count, struct text *out)
{
    if (plan->restores) {
        text_printf(out, "restore");
        return;
    }

    for (size_t rank = 0; rank < count; rank++)
        if (plan->members[rank].takes_tally)
            text_printf(out, "tally %zu>%zu; ", plan->furthest, rank);
    text_printf(out, "%sreshard g%" PRIu64 " at %" PRIu64, plan->has_operations_first ? "go on; " : "",
                plan->old_generation, plan->boundary);
    for (size_t rank = 0; rank < count; rank++)
        if (plan->members[rank].takes_state)
            text_printf(out, "; state %zu>%zu", plan->state_source, rank);
}

/* Every element of every new copy comes exactly once, from a survivor that has it. */
static void check_transfers(const struct recovery_plan *plan, const struct partition *target, size_t rank)
{
    for (size_t shard = 0; rank < target->world_size && shard < target->shard_count; shard++) {
        for (size_t tensor = 0; partition_holds(target, rank, shard) && tensor < COUNT_OF(entries);
             tensor++) {
            size_t times[64] = {0};
            for (const struct transfer *t = plan->transfers; t < plan->transfers + plan->transfer_count;
                 t++) {
                struct range part = transfer_part(t, &plan->old, target, tensor);
                for (size_t i = 0; t->taker == rank && t->new_shard == shard && i < part.count; i++)
                    times[part.first + i]++;
            }
            struct range wanted = partition_part(target, tensor, shard);
            for (size_t i = 0; i < wanted.count; i++)
                assert_int_equal(times[wanted.first + i], 1);
        }
    }
}

static void check_giver(const struct recovery_plan *plan, const Members *members,
                        const struct transfer *transfer)
{
    const Endpoint *giver = members->endpoints[transfer->giver];
    bool has_it = false;
    for (size_t i = 0; i < giver->n_held; i++)
        has_it |= giver->held[i]->generation == plan->old_generation &&
                  partition_holds(&plan->old, giver->held[i]->rank, transfer->old_shard);
    assert_true(has_it && plan->members[transfer->giver].is_survivor);
}

static void write_transfers(const struct recovery_plan *plan, size_t one, size_t other, struct text *out)
{
    for (const struct transfer *t = plan->transfers; t < plan->transfers + plan->transfer_count; t++)
        if ((t->giver == one && t->taker == other) || (t->giver == other && t->taker == one))
            text_printf(out, "%zu.%zu>%zu.%zu ", t->giver, t->old_shard, t->taker, t->new_shard);
}

/* Each member makes the plan for itself. They must agree, down to the order of the transfers between any two.
 */
static void plan_all(const Members *members, const struct sharding *sharding, size_t leavers,
                     struct text *out)
{
    size_t count = members->n_endpoints;
    struct partition target;
    partition_make(&target, sharding, count - leavers, NULL);
    struct recovery_plan *plans = memory_new(count, sizeof *plans);
    for (size_t rank = 0; rank < count; rank++)
        recovery_plan_make(&plans[rank], members, &target, rank);
    write_plan(&plans[0], count, out);

    for (size_t rank = 0; rank < count; rank++) {
        for (size_t other = 0; other < rank; other++) {
            struct text ours = {0}, theirs = {0};
            write_plan(&plans[rank], count, &ours);
            write_plan(&plans[other], count, &theirs);
            write_transfers(&plans[rank], rank, other, &ours);
            write_transfers(&plans[other], rank, other, &theirs);
            assert_string_equal(ours.data, theirs.data);
            text_free(&ours);
            text_free(&theirs);
        }
        for (size_t i = 0; i < plans[rank].transfer_count; i++)
            check_giver(&plans[rank], members, &plans[rank].transfers[i]);
        if (!plans[rank].restores)
            check_transfers(&plans[rank], &target, rank);
    }

    for (size_t rank = 0; rank < count; rank++)
        recovery_plan_free(&plans[rank]);
    free(plans);
    partition_free(&target);
}

/* With one mirror, on one node, shard s is held by the ranks s and s + 1. */
static void assert_plan_with_leavers(const char *reports, size_t leavers, const char *expected)
{
    Members *members = read_members(reports);
    for (enum state_kind kind = STATE_IN_ARRAYS; kind <= STATE_IN_BLOCKS; kind++) {
        struct sharding sharding = sharding_of(kind, 1);
        struct text trace = {0};
        plan_all(members, &sharding, leavers, &trace);
        assert_string_equal(trace.data, expected);
        text_free(&trace);
    }
    message_free(members);
}

static void assert_plan(const char *reports, const char *expected)
{
    assert_plan_with_leavers(reports, 0, expected);
}

TEST(a_job_that_has_not_begun_is_restored)
{
    assert_plan("new; new; new", "restore");
    assert_plan("g1:0/3 v2; g1:1/3 v2; new", "restore");
}

TEST(survivors_at_a_boundary_reshard_there)
{
    assert_plan("g1:0/4 at5 v9; g1:2/4 at5 v9 voting; g1:3/4 at5 v9", "reshard g1 at 5");
    assert_plan("new; g1:1/3 at5 v9; g1:2/3 at5 v9", "reshard g1 at 5; state 1>0");
}

TEST(survivors_past_a_boundary_go_on_to_the_next)
{
    assert_plan("g1:0/3 past5 v10; g1:1/3 past5 v10 voting; new", "go on; reshard g1 at 6; state 0>2");
}

TEST(one_who_missed_a_vote_takes_its_tally)
{
    assert_plan("g1:0/3 at5 v9 voting; g1:2/3 past5 v10", "tally 1>0; go on; reshard g1 at 6");
    assert_plan("g1:0/3 at6 v11; g1:2/3 past5 v10 voting", "tally 0>1; reshard g1 at 6");
    assert_plan("g1:0/3 v0 voting; g1:1/3 at4 v1", "tally 1>0; reshard g1 at 4");
}

TEST(one_who_is_some_boundaries_behind_needs_no_tally)
{
    assert_plan("g1:0/3 at5 v10; g1:1/3 at8 v10", "reshard g1 at 8");
}

TEST(votes_that_changed_nothing_are_held_again)
{
    assert_plan("g1:0/3 at5 v9 voting; g1:1/3 at5 v10", "reshard g1 at 5");
    assert_plan("g1:0/3 at5 v9; g1:1/3 at5 v40", "reshard g1 at 5");
}

TEST(a_lost_shard_rolls_the_job_back)
{
    assert_plan("g1:0/4 at5 v9; g1:2/4 at5 v9", "reshard g1 at 5");
    assert_plan("g1:0/4 at5 v9; g1:3/4 at5 v9", "restore");
    assert_plan("g1:1/2 at5 v9; new; new", "reshard g1 at 5; state 0>1; state 0>2"); /* it held everything */
}

TEST(a_failure_in_mid_reshard_falls_back_on_the_old_shards)
{
    assert_plan("g1:0/4 g2:0/4 at5 v9 voting; g1:2/4 at5 v9; new", "reshard g1 at 5; state 0>2");
    assert_plan("g1:0/4 g2:0/4 at5 v9 voting; g1:2/4 at5 v9; g2:3/4 at5 v9 voting", "reshard g1 at 5");
}

TEST(a_failure_at_the_end_of_a_reshard_uses_the_new_shards)
{
    assert_plan("g2:0/3 at5 v10; g1:2/4 g2:1/3 at5 v9 voting", "reshard g2 at 5");
    assert_plan("g2:0/3 at7 v10; g1:2/4 g2:1/3 at5 v9 voting", "tally 0>1; reshard g2 at 7");
}

TEST(two_generations_that_are_both_broken_do_not_add_up)
{
    assert_plan("g1:0/4 g2:0/4 at5 v9 voting; g1:3/4 at5 v9; g2:1/4 at5 v9 voting", "restore");
}

TEST(a_failure_in_mid_restore_restores_again)
{
    assert_plan("g1:0/4 at50 v90; g2:1/2 v0 voting", "restore");
}

TEST(a_leaver_gives_its_shards_and_takes_nothing)
{
    assert_plan_with_leavers("new; g1:0/4 at5 v9; g1:2/4 at5 v9", 2, "reshard g1 at 5; state 1>0");
}

TEST(a_leaver_that_the_others_have_left_behind_does_not_count)
{
    assert_plan_with_leavers("g2:0/3 at6 v11; g2:1/3 at6 v11; g1:3/4 at5 v10", 1, "reshard g2 at 6");
    assert_plan_with_leavers("g2:0/3 at6 v11; g1:1/2 at5 v10", 1, "restore");
    assert_plan("g2:0/2 at9 v20; g1:1/2 at5 v10", "reshard g2 at 9; state 0>1");
}

TEST(a_hook_that_was_cut_short_sets_the_others_back)
{
    assert_plan("g1:0/4 at5 v9 calls8; g1:1/4 at5 v9 calls7 cut; g1:2/4 at5 v9 calls8 cut; new",
                "reshard g1 at 5; state 1>0; state 1>2; state 1>3");
    assert_plan("g1:0/3 at5 v9 calls8; g1:1/3 at5 v9 calls7", "reshard g1 at 5");
}

TEST(it_rolls_back_only_if_every_copy_of_a_shard_is_gone)
{
    size_t restores = 0;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        struct rng rng = {.seed = seed};
        struct sharding sharding = sharding_of((enum state_kind)rng_below(&rng, 2), rng_below(&rng, 3));
        struct partition old;
        partition_make(&old, &sharding, 1 + rng_below(&rng, 8), NULL);

        Members *members = message_create(&members__descriptor);
        bool is_held[8] = {0};
        for (size_t rank = 0; rank < old.world_size; rank++) {
            bool is_lost = rng_below(&rng, 4) == 0;
            if (is_lost && members->n_endpoints > 0 && rng_below(&rng, 2))
                continue;
            Endpoint *endpoint = add_member(members);
            endpoint->progress->place = PROGRESS__PLACE__AT_BOUNDARY;
            if (!is_lost)
                add_held(endpoint, 1, rank, old.world_size);
            for (size_t shard = 0; !is_lost && shard < old.shard_count; shard++)
                is_held[shard] |= partition_holds(&old, rank, shard);
        }

        struct text trace = {0};
        plan_all(members, &sharding, rng_below(&rng, members->n_endpoints), &trace);
        bool has_restored = strcmp(trace.data, "restore") == 0;
        assert_int_equal(has_restored, memchr(is_held, false, old.shard_count) != NULL);
        restores += has_restored;
        text_free(&trace);
        message_free(members);
        partition_free(&old);
    }
    assert_in_range(restores, 200, 1800);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_has_not_begun_is_restored),
        cmocka_unit_test(survivors_at_a_boundary_reshard_there),
        cmocka_unit_test(survivors_past_a_boundary_go_on_to_the_next),
        cmocka_unit_test(one_who_missed_a_vote_takes_its_tally),
        cmocka_unit_test(one_who_is_some_boundaries_behind_needs_no_tally),
        cmocka_unit_test(votes_that_changed_nothing_are_held_again),
        cmocka_unit_test(a_lost_shard_rolls_the_job_back),
        cmocka_unit_test(a_failure_in_mid_reshard_falls_back_on_the_old_shards),
        cmocka_unit_test(a_failure_at_the_end_of_a_reshard_uses_the_new_shards),
        cmocka_unit_test(two_generations_that_are_both_broken_do_not_add_up),
        cmocka_unit_test(a_failure_in_mid_restore_restores_again),
        cmocka_unit_test(a_leaver_gives_its_shards_and_takes_nothing),
        cmocka_unit_test(a_leaver_that_the_others_have_left_behind_does_not_count),
        cmocka_unit_test(a_hook_that_was_cut_short_sets_the_others_back),
        cmocka_unit_test(it_rolls_back_only_if_every_copy_of_a_shard_is_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
