#include "tests/unit/unit.h"

#include "base/numbers.h"
#include "base/random.h"
#include "base/scalar.h"

#include <math.h>

static const struct bounds any = {.least = -INFINITY, .most = INFINITY};

TEST(a_number_has_many_spellings)
{
    static const char *const spellings[] = {"1e-3", "1.0e-3", "0.001", ".001", "+1E-3", "0.000_1e1"};
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        struct error err;
        double value = 0;
        assert_true(scalar_number(spellings[i], any, &value, &err));
        assert_true(value == 0.001);
    }
}

TEST(what_strtod_would_take_is_not_always_a_number)
{
    static const char *const wrong[] = {"",      "1e-3x", "nan", ".nan", "inf", "0x10",
                                        "1e999", "0,001", "1 2", "_1",   "1_"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        struct error err;
        double value;
        assert_false(scalar_number(wrong[i], any, &value, &err));
        assert_contains(err.message, "expected a number");
    }
}

TEST(whole_numbers_are_exact_and_bounded)
{
    struct error err;
    int64_t value;
    assert_true(scalar_integer("9223372036854775807", 0, INT64_MAX, &value, &err) && value == INT64_MAX);
    assert_true(scalar_integer("1e3", 0, 1000, &value, &err) && value == 1000);
    assert_true(scalar_integer("007", 0, 1000, &value, &err) && value == 7);
    assert_true(scalar_integer("10.0", 0, 1000, &value, &err) && value == 10);
    assert_false(scalar_integer("010", 0, 1000, &value, &err));
    assert_false(scalar_integer("10.000", 0, 1000, &value, &err));
    assert_false(scalar_integer("9223372036854775808", 0, INT64_MAX, &value, &err));
    assert_false(scalar_integer("2.5", 0, 10, &value, &err));
    assert_string_equal(err.message, "expected a whole number from 0 to 10, found '2.5'");
}

TEST(times_have_units)
{
    struct error err;
    int64_t value;
    struct bounds bounds = {.least = 100, .most = 1e7};
    assert_true(scalar_duration("1.5s", bounds, &value, &err) && value == 1500);
    assert_true(scalar_duration("250 ms", bounds, &value, &err) && value == 250);
    assert_true(scalar_duration("2m", bounds, &value, &err) && value == 120000);
    assert_true(scalar_duration("3", bounds, &value, &err) && value == 3000);
    assert_false(scalar_duration("5ms", bounds, &value, &err));
    assert_false(scalar_duration("10 parsecs", bounds, &value, &err));
}

TEST(a_wrong_choice_gets_the_nearest_and_the_list)
{
    static const char *const choices[] = {"auto", "shm", "gloo", NULL};
    struct error err;
    int index;
    assert_true(scalar_choice("GLOO", choices, &index, &err) && index == 2);
    assert_false(scalar_choice("glo", choices, &index, &err));
    assert_string_equal(err.message, "'glo' is not allowed; did you mean 'gloo'? (allowed: auto, shm, gloo)");
    assert_false(scalar_choice("mpi", choices, &index, &err));
    assert_string_equal(err.message, "'mpi' is not allowed (allowed: auto, shm, gloo)");
}

TEST(printed_numbers_read_back_the_same)
{
    assert_string_equal(format_number(0.1).string, "0.1");
    struct rng rng = {.seed = 1};
    for (int i = 0; i < 10000; i++) {
        double value = ldexp(random_normal(2, (uint64_t)i), (int)rng_below(&rng, 200) - 100), back = 0;
        struct error err;
        assert_true(scalar_number(format_number(value).string, any, &back, &err) && back == value);
    }
}

TEST(split_parts_tile_the_whole)
{
    for (size_t count = 0; count < 40; count++) {
        for (size_t parts = 1; parts < 14; parts++) {
            size_t next = 0;
            for (size_t part = 0; part < parts; part++) {
                struct range range = range_split(count, part, parts);
                assert_int_equal(range.first, next);
                assert_in_range(range.count, count / parts, range_split(count, 0, parts).count);
                next += range.count;
            }
            assert_int_equal(next, count);
        }
    }
}

TEST(a_permutation_visits_everything_once)
{
    static const size_t counts[] = {1, 2, 3, 63, 64, 65, 1000, 4097};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        bool *seen = memory_new(counts[i], sizeof *seen);
        for (size_t position = 0; position < counts[i]; position++) {
            size_t index = random_permute(7, position, counts[i]);
            assert_true(index < counts[i] && !seen[index]);
            seen[index] = true;
        }
        free(seen);
    }
}

TEST(shuffles_put_each_sample_everywhere_equally_often)
{
    enum { COUNT = 10, EPOCHS = 20000 };
    size_t times[COUNT][COUNT] = {0};
    for (uint64_t epoch = 0; epoch < EPOCHS; epoch++)
        for (size_t position = 0; position < COUNT; position++)
            times[position][random_permute(random_key(0, RANDOM_SHUFFLE, epoch), position, COUNT)]++;

    for (size_t position = 0; position < COUNT; position++)
        for (size_t index = 0; index < COUNT; index++)
            assert_in_range(times[position][index], 1800, 2200); /* 2,000, within 4.7 deviations */
}

TEST(normal_numbers_have_unit_variance)
{
    double sum = 0, squares = 0, count = 100000;
    for (uint64_t i = 0; i < (uint64_t)count; i++) {
        sum += random_normal(3, i);
        squares += pow(random_normal(3, i), 2);
    }
    assert_true(fabs(sum / count) < 0.02 && fabs(squares / count - 1) < 0.02);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_number_has_many_spellings),
        cmocka_unit_test(what_strtod_would_take_is_not_always_a_number),
        cmocka_unit_test(whole_numbers_are_exact_and_bounded),
        cmocka_unit_test(times_have_units),
        cmocka_unit_test(a_wrong_choice_gets_the_nearest_and_the_list),
        cmocka_unit_test(printed_numbers_read_back_the_same),
        cmocka_unit_test(split_parts_tile_the_whole),
        cmocka_unit_test(a_permutation_visits_everything_once),
        cmocka_unit_test(shuffles_put_each_sample_everywhere_equally_often),
        cmocka_unit_test(normal_numbers_have_unit_variance),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
