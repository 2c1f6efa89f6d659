#include "tests/unit/unit.h"

#include "worker/zero/layout.h"

enum { MAX_TENSORS = 12 };

static void check_bucket(const struct layout *layout, size_t index, size_t *next_tensor, size_t *end)
{
    const struct bucket *bucket = &layout->buckets[index];
    assert_int_equal(bucket->tensors.first + bucket->tensors.count, *next_tensor);
    assert_true(bucket->offset >= *end);
    assert_true(bucket->shard_offset + bucket->share <= layout->shard_length);

    size_t at = bucket->offset; /* the tensors' extents tile the bucket */
    for (size_t i = bucket->tensors.first; i < *next_tensor; i++) {
        assert_int_equal(layout->placements[i].bucket, index);
        assert_int_equal(layout->placements[i].offset, at);
        assert_true(layout->placements[i].extent >= layout->tensors.entries[i].count);
        at += layout->placements[i].extent;
    }
    assert_int_equal(at, bucket->offset + bucket->share * layout->world_size);
    *next_tensor = bucket->tensors.first;
    *end = at;
}

static void check_owners(const struct layout *layout, size_t tensor)
{
    size_t next = 0;
    for (size_t rank = 0; rank < layout->world_size; rank++) {
        struct range owned = layout_owned(layout, tensor, rank);
        assert_true(owned.count == 0 || owned.first == next);
        next += owned.count;
    }
    assert_int_equal(next, layout->tensors.entries[tensor].count);
}

TEST(every_parameter_has_one_place_and_one_owner)
{
    for (uint64_t seed = 0; seed < 3000; seed++) {
        struct rng rng = {.seed = seed};
        struct tensor_entry entries[MAX_TENSORS] = {0};
        struct tensor_table tensors = {entries, 1 + rng_below(&rng, MAX_TENSORS)};
        for (size_t i = 0; i < tensors.count; i++) {
            entries[i].count = 1 + rng_below(&rng, (size_t)1 << rng_below(&rng, 24));
            entries[i].begins_block = rng_below(&rng, 3) == 0;
        }

        struct layout layout;
        layout_make(&layout, tensors, seed % 3 ? BUCKETS_BY_SIZE : BUCKETS_BY_BLOCK, 1 + rng_below(&rng, 13),
                    seed % 2 ? 1 : 1024);
        size_t next_tensor = tensors.count, end = 0;
        for (size_t i = 0; i < layout.bucket_count; i++)
            check_bucket(&layout, i, &next_tensor, &end);
        assert_true(next_tensor == 0 && end == layout.length);

        for (size_t i = 0; i < tensors.count; i++)
            check_owners(&layout, i);
        layout_free(&layout);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_parameter_has_one_place_and_one_owner),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
