/* The device's kernels against plain arithmetic in double, for every kernel set and several thread
 * counts. Training results are held to PyTorch's in reference/. */
#include "tests/unit/unit.h"

#include "worker/device/cpu/blas.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/cpu/kernels.h"

#include <math.h>

static const float guard = 12345;

static void on_every_device(void (*check)(struct device *device))
{
    const struct kernel_set *sets[KERNEL_SET_COUNT];
    for (size_t i = kernel_sets_usable(sets); i-- > 0;) {
        setenv("TROUPE_KERNELS", sets[i]->name, 1);
        for (int threads = 1; threads <= 3; threads += 2) {
            struct device *device;
            struct error err;
            assert_int_equal(
                cpu_device.open(&(struct device_settings){threads, 64, .precision = TROUPE_FLOAT32}, &device,
                                &err),
                STATUS_OK);
            check(device);
            device->ops->close(device);
        }
    }
}

static float *random_floats(struct rng *rng, size_t count)
{
    float *values = memory_new(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = rng_float(rng);
    return values;
}

/* What lies between its rows is `guard`. */
static troupe_matrix random_matrix(struct rng *rng, size_t rows, size_t columns, bool transposed)
{
    if (transposed)
        return troupe_transposed(random_matrix(rng, columns, rows, false));

    size_t stride = columns + rng_below(rng, 2) * 3;
    float *data = random_floats(rng, rows * stride);
    for (size_t i = 0; i < rows * stride; i++)
        data[i] = i % stride < columns ? data[i] : guard;
    return (troupe_matrix){data, rows, columns, stride, .type = TROUPE_FLOAT32};
}

static void check_product(struct device *device, struct rng *rng, size_t m, size_t n, size_t k)
{
    troupe_matrix a = random_matrix(rng, m, k, rng_below(rng, 2)),
                  b = random_matrix(rng, k, n, rng_below(rng, 2));
    troupe_matrix c = random_matrix(rng, m, n, false);
    c.flags = rng_below(rng, 2) ? TROUPE_ACCUMULATE : 0;

    double *expected = memory_new(m * c.stride, sizeof *expected);
    for (size_t i = 0; i < m * c.stride; i++) {
        float *element = (float *)c.data + i;
        expected[i] = *element == guard || c.flags ? *element : 0;
        for (size_t p = 0; *element != guard && p < k; p++)
            expected[i] += (double)*matrix_at(a, i / c.stride, p) * *matrix_at(b, p, i % c.stride);
        if (*element != guard && !c.flags)
            *element = NAN; /* what is overwritten must not be read */
    }

    device->ops->matmul(device, c, a, b);
    for (size_t i = 0; i < m * c.stride; i++)
        if (!(fabs(((float *)c.data)[i] - expected[i]) <= 1e-5 + 2e-7 * (double)k))
            fail_msg("%zu by %zu by %zu: element %zu is %g, not %g", m, n, k, i, ((float *)c.data)[i],
                     expected[i]);
    free(expected);
    free(a.data);
    free(b.data);
    free(c.data);
}

static void check_products(struct device *device)
{
    struct rng rng = {.seed = 1};
    for (int i = 0; i < 150; i++)
        check_product(device, &rng, 1 + rng_below(&rng, 70), 1 + rng_below(&rng, 140),
                      1 + rng_below(&rng, 40));
    for (int i = 0; i < 6; i++) { /* more than one block of depth, and of width */
        check_product(device, &rng, 13, 80, 2100);
        check_product(device, &rng, 7, 1300, 64);
        check_product(device, &rng, 96, 128, 48);
    }
    check_product(device, &rng, THIN_MOST + 1, THIN_MOST + 2, THIN_MOST + 3);
}

TEST(products_are_right_for_any_shape)
{
    on_every_device(check_products);
}

static void check_layer(struct device *device)
{
    struct rng rng = {.seed = 2};
    troupe_matrix x = random_matrix(&rng, 301, 263, false), gradient = random_matrix(&rng, 301, 263, false);
    troupe_matrix bias = random_matrix(&rng, 1, 263, false), sum = random_matrix(&rng, 1, 263, false);
    rng.draws = 0;
    troupe_matrix x_before = random_matrix(&rng, 301, 263, false),
                  before = random_matrix(&rng, 301, 263, false);

    device->ops->add_bias(device, x, bias, true);
    device->ops->relu_backward(device, gradient, x);
    device->ops->sum_rows(device, sum, gradient);
    sum.flags = TROUPE_ACCUMULATE;
    device->ops->sum_rows(device, sum, gradient);

    for (size_t j = 0; j < x.columns; j++) {
        double total = 0;
        for (size_t i = 0; i < x.rows; i++) {
            float output = fmaxf(0, *matrix_at(x_before, i, j) + *matrix_at(bias, 0, j));
            assert_true(*matrix_at(x, i, j) == output);
            total += output > 0 ? *matrix_at(before, i, j) : 0;
        }
        assert_true(fabs(*matrix_at(sum, 0, j) - 2 * total) < 1e-3);
    }

    troupe_matrix all[] = {x, gradient, bias, sum, x_before, before};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        free(all[i].data);
}

TEST(a_layers_small_kernels_are_right)
{
    on_every_device(check_layer);
}

static void check_squares(struct device *device)
{
    struct rng rng = {.seed = 3};
    float *values = random_floats(&rng, 200003);
    double total = 1, expected = 1;
    for (size_t i = 0; i < 200003; i++)
        expected += (double)values[i] * values[i];
    device->ops->add_squares(device, &total, values, 200003);
    assert_true(fabs(total / expected - 1) < 1e-7);

    values[777] = INFINITY;
    device->ops->add_squares(device, &total, values, 200003);
    assert_false(isfinite(total));
    free(values);
}

TEST(the_norm_is_accurate_and_sees_an_infinity)
{
    on_every_device(check_squares);
}

static void check_large_logits(struct device *device)
{
    float logits[] = {1000, 0, -1000, 5, 5, 5}, gradient[6];
    int32_t labels[] = {1, 0};
    struct score score = {0};
    device->ops->cross_entropy(device, &(struct loss){{gradient, 2, 3, .stride = 3},
                                                      {logits, 2, 3, .stride = 3},
                                                      {labels, 2, 1, .stride = 1},
                                                      0.5F,
                                                      &score});
    assert_true(fabs(score.loss - 1000 - log(3)) < 1e-6);
    assert_true(score.correct == 1); /* a tie goes to the first class, as in torch.argmax */
    assert_true(gradient[0] == 0.5F && gradient[1] == -0.5F && gradient[2] == 0);
}

TEST(cross_entropy_survives_large_logits)
{
    on_every_device(check_large_logits);
}

enum { COUNT = 1000 };

/* One Adam step over fixed data, cut into spans of `piece`. Returns the parameters, then the moments. */
static float *updated(const struct kernel_set *kernels, size_t piece, bool others_read)
{
    struct rng rng = {.seed = 4};
    float *data = random_floats(&rng, 4 * COUNT);
    for (size_t i = 2 * COUNT; i < 3 * COUNT; i++)
        data[i] = fabsf(data[i]);

    struct update_rule rule = {UPDATE_ADAM, 0.7F, 0.5F, 0, 0.1F, 0.999F, 0.001F, .eps = 1e-8F};
    for (size_t at = 0; at < COUNT; at += piece) {
        float *p = data + at;
        struct update_span span = {
            p, p + 3 * COUNT, p + COUNT,     p + 2 * COUNT, size_min(piece, COUNT - at), 0.01F,
            3, 0.1F,          .shrink = 0.9F};
        kernels->update(&rule, &span, others_read);
    }
    return data;
}

TEST(an_update_has_the_same_bits_however_it_is_cut_and_in_every_set)
{
    const struct kernel_set *sets[KERNEL_SET_COUNT];
    float *expected = updated(&kernels_portable, 1, false);
    for (size_t i = kernel_sets_usable(sets); i-- > 0;) {
        for (size_t piece = 7; piece < 2 * COUNT; piece = piece * 3 + 1) {
            float *found = updated(sets[i], piece, piece % 2);
            assert_memory_equal(found, expected, 4 * COUNT * sizeof(float));
            free(found);
        }
    }
    free(expected);
}

TEST(blis_does_not_fall_back_to_generic_kernels)
{
    const struct kernel_set *sets[KERNEL_SET_COUNT];
    if (kernel_sets_usable(sets) == 1)
        skip();
    assert_string_not_equal(blas_name(), "generic");
}

int main(void)
{
    blas_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_are_right_for_any_shape),
        cmocka_unit_test(a_layers_small_kernels_are_right),
        cmocka_unit_test(the_norm_is_accurate_and_sees_an_infinity),
        cmocka_unit_test(cross_entropy_survives_large_logits),
        cmocka_unit_test(an_update_has_the_same_bits_however_it_is_cut_and_in_every_set),
        cmocka_unit_test(blis_does_not_fall_back_to_generic_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
