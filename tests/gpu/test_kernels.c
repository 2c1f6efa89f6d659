/* Every kernel of the CUDA device against the CPU's, on a GPU or over the simulation. A case is one function
 * that is run on both devices, and leaves its results in one arena. test_fused.c has the fused kernels.
 *
 * Usage: test_kernels [plain] [fused] [gpt2]
 * `gpt2` is the fused kernels at GPT-2's sizes. The default is all that the build has, and over the
 * simulation all but that. */
#include "tests/gpu/twins.h"

#include "base/numbers.h"
#include "worker/device/cpu/blas.h"
#include "worker/device/cpu/cpu.h"

#include <math.h>
#include <stdio.h>

enum { ARENA_FLOATS = 1 << 22 };

struct fixture {
    struct device *device;
    float *arena;
    struct score *score;
    size_t used;
    struct rng rng;
};

static struct fixture fixtures[2];
static uint32_t precision; /* of the parameters in the case under way */

/* Leaves a gap after it, which no kernel may touch. `skew` misaligns it. */
static float *take(struct fixture *fixture, size_t count, size_t skew, float least)
{
    size_t length = round_up(skew + count + 1, 32);
    assert_true(fixture->used + length <= ARENA_FLOATS);
    float *values = memory_new(length, sizeof *values), *place = fixture->arena + fixture->used;
    for (size_t i = 0; i < length; i++)
        values[i] = fmaxf(least, rng_float(&fixture->rng));

    device_upload(fixture->device, place, values, length * sizeof *values);
    free(values);
    fixture->used += length;
    return place + skew;
}

static troupe_matrix matrix(struct fixture *fixture, size_t rows, size_t columns, uint32_t flags)
{
    if (flags & TROUPE_TRANSPOSED)
        return troupe_transposed(matrix(fixture, columns, rows, 0));
    size_t stride = columns + rng_below(&fixture->rng, 2);
    return (troupe_matrix){take(fixture, rows * stride, 0, -1), rows, columns, stride, TROUPE_FLOAT32, flags};
}

/* Its values are eighths, which every precision holds, so that no device rounds them. */
static troupe_matrix coarse(struct fixture *fixture, size_t rows, size_t columns, uint32_t flags,
                            uint32_t type)
{
    if (flags & TROUPE_TRANSPOSED)
        return troupe_transposed(coarse(fixture, columns, rows, 0, type));

    troupe_matrix wide = matrix(fixture, rows, columns, 0), narrow = matrix(fixture, rows, columns, 0);
    float *values = memory_new(rows * wide.stride, sizeof *values);
    for (size_t i = 0; i < rows * wide.stride; i++)
        values[i] = roundf(8 * rng_float(&fixture->rng)) / 8;
    device_upload(fixture->device, wide.data, values, rows * wide.stride * sizeof *values);
    free(values);

    narrow.type = type;
    fixture->device->ops->convert(fixture->device, narrow, wide);
    return narrow;
}

static void assert_close(double found, double expected, double tolerance, const char *what, size_t index)
{
    if (found != expected && !(isnan(found) && isnan(expected)) &&
        !(fabs(found - expected) <= tolerance * (1 + fabs(expected))))
        fail_msg("%s %zu is %.9g on the GPU, and %.9g on the CPU", what, index, found, expected);
}

static void compare(void (*run_case)(struct fixture *fixture, size_t a, size_t b), size_t a, size_t b,
                    double tolerance)
{
    float *results[2];
    struct score scores[2] = {0};
    for (int i = 0; i < 2; i++) {
        struct fixture *fixture = &fixtures[i];
        struct device *device = fixture->device;
        struct error err;
        fixture->used = 0;
        fixture->rng = (struct rng){.seed = a * 1000 + b};
        device_upload(device, fixture->score, &(struct score){1, 2}, sizeof(struct score));
        run_case(fixture, a, b);

        results[i] = memory_new(fixture->used, sizeof(float));
        if (device->ops->download(device, results[i], fixture->arena, fixture->used * sizeof(float), &err) !=
                STATUS_OK ||
            device->ops->download(device, &scores[i], fixture->score, sizeof scores[i], &err) != STATUS_OK)
            fail_msg("%s", err.message);
    }

    for (size_t i = 0; i < fixtures[0].used; i++)
        assert_close(results[1][i], results[0][i], tolerance, "float", i);
    assert_close(scores[1].loss, scores[0].loss, 1e-6, "sum", 0);
    assert_close(scores[1].correct, scores[0].correct, 0, "sum", 1);
    free(results[0]);
    free(results[1]);
}

static void run_products(struct fixture *fixture, size_t m, size_t n)
{
    size_t k = m + 5;
    for (uint32_t form = 0; form < 8; form++) {
        bool is_exact = precision == TROUPE_FLOAT32;
        troupe_matrix a =
            is_exact ? matrix(fixture, m, k, form & 1) : coarse(fixture, m, k, form & 1, TROUPE_FLOAT32);
        troupe_matrix b = is_exact
                              ? matrix(fixture, k, n, form >> 1 & 1)
                              : coarse(fixture, k, n, form >> 1 & 1, form & 4 ? precision : TROUPE_FLOAT32);
        fixture->device->ops->matmul(fixture->device, matrix(fixture, m, n, form & 4 ? TROUPE_ACCUMULATE : 0),
                                     a, b);
    }
}

static void run_layer(struct fixture *fixture, size_t rows, size_t columns)
{
    struct device *device = fixture->device;
    for (int variant = 0; variant < 2; variant++) {
        troupe_matrix x = matrix(fixture, rows, columns, 0), gradient = matrix(fixture, rows, columns, 0);
        device->ops->add_bias(device, x, coarse(fixture, 1, columns, 0, precision), variant);
        device->ops->relu_backward(device, gradient, x);
        device->ops->sum_rows(device, matrix(fixture, 1, columns, variant ? TROUPE_ACCUMULATE : 0), gradient);
    }
}

static void run_losses(struct fixture *fixture, size_t rows, size_t columns)
{
    struct device *device = fixture->device;
    int32_t *labels = memory_new(rows, sizeof *labels);
    for (size_t i = 0; i < rows; i++)
        labels[i] = (int32_t)rng_below(&fixture->rng, size_min(columns, 3));
    troupe_matrix classes = {take(fixture, rows, 0, -1), rows, 1, 1, .type = TROUPE_INT32};
    device_upload(device, classes.data, labels, rows * sizeof *labels);
    free(labels);

    troupe_matrix outputs = matrix(fixture, rows, columns, 0), values = matrix(fixture, rows, columns, 0);
    troupe_matrix tied = {take(fixture, rows * columns, 0, 0.99F), rows, columns, columns,
                          .type = TROUPE_FLOAT32};
    device->ops->cross_entropy(
        device, &(struct loss){matrix(fixture, rows, columns, 0), outputs, classes, 0.5F, fixture->score});
    device->ops->cross_entropy(device, &(struct loss){tied, tied, classes, 1, fixture->score});
    device->ops->squared_error(
        device, &(struct loss){matrix(fixture, rows, columns, 0), outputs, values, 0.5F, fixture->score});
}

static void run_rows(struct fixture *fixture, size_t rows, size_t columns)
{
    struct device *device = fixture->device;
    for (uint32_t flags = 0; flags <= TROUPE_ACCUMULATE; flags += TROUPE_ACCUMULATE) {
        struct layer_norm norm = {.out = matrix(fixture, rows, columns, 0)};
        norm.x = matrix(fixture, rows, columns, 0);
        norm.gain = coarse(fixture, 1, columns, 0, precision);
        norm.bias = coarse(fixture, 1, columns, 0, precision);
        norm.x_gradient = matrix(fixture, rows, columns, flags);
        norm.gain_gradient = matrix(fixture, 1, columns, flags);
        device->ops->layer_norm(device, &norm);
        norm.out = matrix(fixture, rows, columns, 0);
        device->ops->layer_norm_backward(device, &norm);

        device->ops->gelu(device, matrix(fixture, rows, columns, 0), norm.x);
        device->ops->gelu_backward(device, norm.out, norm.x);
        device->ops->convert(device, matrix(fixture, rows, columns, flags), norm.x);
    }
}

/* Floats of every size, through 16 bits and back. */
static void run_rounding(struct fixture *fixture, size_t count, size_t unused)
{
    (void)unused;
    float *values = memory_new(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = ldexpf(roundf(4096 * rng_float(&fixture->rng)), (int)(i % 48) - 40);
    troupe_matrix wide = matrix(fixture, 1, count, 0), narrow = matrix(fixture, 1, count, 0);
    device_upload(fixture->device, wide.data, values, count * sizeof *values);
    free(values);

    narrow.type = precision;
    fixture->device->ops->convert(fixture->device, narrow, wide);
    fixture->device->ops->convert(fixture->device, wide, narrow);
}

static void run_embedding(struct fixture *fixture, size_t length, size_t width)
{
    enum { SAMPLES = 3, VOCABULARY = 11 };
    struct device *device = fixture->device;
    int32_t *tokens = memory_new(SAMPLES * length, sizeof *tokens);
    for (size_t i = 0; i < SAMPLES * length; i++)
        tokens[i] = (int32_t)rng_below(&fixture->rng, VOCABULARY - 1);
    struct embedding embedding = {
        .tokens = {take(fixture, SAMPLES * length, 0, -1), SAMPLES, length, length, .type = TROUPE_INT32}};
    device_upload(device, embedding.tokens.data, tokens, SAMPLES * length * sizeof *tokens);
    free(tokens);

    embedding.out = matrix(fixture, SAMPLES * length, width, 0);
    embedding.table = coarse(fixture, VOCABULARY, width, 0, precision);
    embedding.positions = coarse(fixture, length, width, 0, precision);
    device->ops->embed(device, &embedding);
    for (uint32_t flags = 0; flags <= TROUPE_ACCUMULATE; flags += TROUPE_ACCUMULATE) {
        embedding.table = matrix(fixture, VOCABULARY, width, flags);
        embedding.positions = matrix(fixture, length, width, flags);
        device->ops->embed_backward(device, &embedding);
    }
}

static void run_attention(struct fixture *fixture, size_t length, size_t head_width)
{
    size_t heads = 3, rows = 2 * length, width = heads * head_width;
    struct attention attention = {matrix(fixture, rows, width, 0), .heads = heads, .length = length};
    attention.qkv = matrix(fixture, rows, 3 * width, 0);
    fixture->device->ops->attention(fixture->device, &attention);
    attention.out = matrix(fixture, rows, width, 0);
    attention.qkv_gradient = matrix(fixture, rows, 3 * width, 0);
    fixture->device->ops->attention_backward(fixture->device, &attention);
}

static void run_bins(struct fixture *fixture, size_t blocks, size_t unused)
{
    (void)unused;
    double *bins = (void *)take(fixture, (size_t)2 * SQUARES_BINS, 0, -1);
    troupe_matrix values = coarse(fixture, 1, blocks * SQUARES_BLOCK, 0, TROUPE_FLOAT32);
    fixture->device->ops->zero(fixture->device, bins, SQUARES_BINS * sizeof *bins);
    fixture->device->ops->bin_squares(fixture->device, bins, values.data, values.columns);
}

static void run_flat(struct fixture *fixture, size_t count, size_t skew)
{
    struct device *device = fixture->device;
    float *values = take(fixture, count, skew, -1), *others = take(fixture, count, 0, -1);
    device->ops->add_squares(device, &fixture->score->loss, values, count);
    device->ops->copy(device, others, values, count, true);
    device->ops->add_squares(device, &fixture->score->loss, others, count);
    device->ops->copy(device, values, others, count / 2 + 1, false);
    device->ops->zero(device, others, count / 3 * sizeof(float));
}

static void run_lerp(struct fixture *fixture, size_t count, size_t skew)
{
    static const float weights[] = {0.001F, 0.7F, 1};
    for (size_t i = 0; i < COUNT_OF(weights); i++) {
        float *to = take(fixture, count, skew, -1), *from = take(fixture, count, i % 2, -1);
        fixture->device->ops->lerp(fixture->device, to, vector_of(from, count, TROUPE_FLOAT32), weights[i]);
    }
}

/* More spans than one launch takes, aligned and not. */
static void run_update(struct fixture *fixture, size_t kind, size_t longest)
{
    struct update_span spans[60];
    for (size_t i = 0; i < COUNT_OF(spans); i++) {
        size_t count = 1 + rng_below(&fixture->rng, longest);
        spans[i] = (struct update_span){
            .count = count, .rate = 0.01F * (float)i, .correction = 3, .l2 = 0.1F, .shrink = 0.9F};
        spans[i].parameters = take(fixture, count, i % 3, -1);
        spans[i].gradient = take(fixture, count, i % 3, -1);
        spans[i].first_moment = kind == UPDATE_SGD ? NULL : take(fixture, count, 0, -1);
        spans[i].second_moment = kind == UPDATE_ADAM ? take(fixture, count, 0, 0.01F) : NULL;
    }
    struct update_rule rule = {(enum update_kind)kind, 0.7F, 0.5F, 0.9F, 0.1F, 0.999F, 0.001F, .eps = 1e-8F};
    fixture->device->ops->update(fixture->device, &rule, spans, COUNT_OF(spans));
}

static const size_t shapes[][2] = {{1, 1}, {7, 10}, {9, 33}, {70, 300}};

TEST(products)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        compare(run_products, shapes[i][0], shapes[i][1],
                2e-5); /* TF32 would be a hundred times as far off */
}

TEST(bias_relu_and_row_sums)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        compare(run_layer, shapes[i][0], shapes[i][1], 2e-5);
}

TEST(layer_norm_and_gelu)
{
    for (size_t i = 1; i < COUNT_OF(shapes); i++)
        compare(run_rows, shapes[i][0], shapes[i][1], 3e-5);
}

TEST(rounding)
{
    compare(run_rounding, 5000, 0, 0);
}

TEST(embeddings)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        compare(run_embedding, shapes[i][0], shapes[i][1], 1e-6);
}

TEST(causal_attention)
{
    static const size_t sizes[][2] = {{1, 1}, {19, 8}, {70, 5}, {137, 16}};
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        compare(run_attention, sizes[i][0], sizes[i][1], precision == TROUPE_FLOAT32 ? 1e-5 : 3e-2);
}

TEST(losses)
{
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        compare(run_losses, shapes[i][0], shapes[i][1], 1e-6);
    compare(run_losses, 8200, 2, 1e-6); /* more rows than the grid has warps */
}

TEST(norms_and_copies)
{
    static const size_t counts[] = {1, 5, 1024, 4099, 1100003};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        compare(run_flat, counts[i], i % 2, 0);
    compare(run_bins, 37, 0, 0);
}

TEST(updates)
{
    for (size_t kind = UPDATE_SGD; kind <= UPDATE_ADAM; kind++) {
        compare(run_update, kind, 9, 1e-6);
        compare(run_update, kind, 3000, 1e-6);
    }
    compare(run_lerp, 5, 1, 1e-6);
    compare(run_lerp, 4099, 0, 1e-6);
}

static enum status open_fixture(struct fixture *fixture, const char *name, struct error *err)
{
    const struct device_ops *ops;
    void *arena = NULL, *score = NULL;
    enum status status = device_find(name, &ops, err);
    if (status == STATUS_OK)
        status = ops->open(&(struct device_settings){1, 1, .precision = precision}, &fixture->device, err);
    if (status == STATUS_OK)
        status = ops->reserve(fixture->device, 0, err);
    if (status == STATUS_OK)
        status = ops->allocate(fixture->device, ARENA_FLOATS * sizeof(float), &arena, err);
    if (status == STATUS_OK)
        status = ops->allocate(fixture->device, sizeof(struct score), &score, err);
    fixture->arena = arena;
    fixture->score = score;
    return status;
}

static int test_plain_kernels(void)
{
    static const uint32_t precisions[] = {TROUPE_FLOAT32, TROUPE_BFLOAT16, TROUPE_FLOAT16};
    const struct CMUnitTest at_any_precision[] = {
        cmocka_unit_test(products),
        cmocka_unit_test(bias_relu_and_row_sums),
        cmocka_unit_test(layer_norm_and_gelu),
        cmocka_unit_test(rounding),
        cmocka_unit_test(embeddings),
        cmocka_unit_test(causal_attention),
    };
    const struct CMUnitTest of_floats[] = {cmocka_unit_test(losses), cmocka_unit_test(norms_and_copies),
                                           cmocka_unit_test(updates)};

    int failures = 0;
    for (size_t i = 0; i < COUNT_OF(precisions); i++) {
        struct error err;
        precision = precisions[i];
        if (open_fixture(&fixtures[0], "cpu", &err) != STATUS_OK ||
            open_fixture(&fixtures[1], "cuda", &err) != STATUS_OK) {
            fprintf(stderr, "%s\n", err.message);
            return 2;
        }

        failures += cmocka_run_group_tests(at_any_precision, NULL, NULL);
        failures += i == 0 ? cmocka_run_group_tests(of_floats, NULL, NULL) : 0;
        for (int side = 0; side < 2; side++)
            fixtures[side].device->ops->close(fixtures[side].device);
    }
    return failures;
}

static bool is_chosen(char **arguments, const char *part, bool by_default)
{
    for (char **argument = arguments; *argument; argument++)
        if (strcmp(*argument, part) == 0)
            return true;
    return !*arguments && by_default;
}

int main(int argc, char **argv)
{
    char **parts = argv + 1;
    if (is_chosen(parts, "plain", false) + is_chosen(parts, "fused", false) +
            is_chosen(parts, "gpt2", false) !=
        argc - 1) {
        fprintf(stderr, "usage: test_kernels [plain] [fused] [gpt2]\n");
        return 2;
    }

    const struct device_ops *ops;
    struct error err;
    if (device_find("cuda", &ops, &err) != STATUS_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 2;
    }

    blas_start();
    int failures = is_chosen(parts, "plain", true) ? test_plain_kernels() : 0;
    if (is_chosen(parts, "fused", ops->fused))
        failures += test_fused_kernels(ops, false);
    if (is_chosen(parts, "gpt2", ops->fused && !getenv("TROUPE_CUDA_MODULE")))
        failures += test_fused_kernels(ops, true);
    return failures > 0;
}
