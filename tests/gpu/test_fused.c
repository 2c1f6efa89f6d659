/* Every fused kernel against the CPU's plain ones, which are given the same rounded inputs and round nothing.
 * Inputs are scaled so that results are about 1. */
#include "tests/gpu/twins.h"

#include "base/machine.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/fused.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Of a result in fp32. Tensor cores truncate as they add, so it is many times a float's rounding. */
static const double SUM_TOLERANCE = 2e-4;

static struct bench bench;
static struct device *cpu, *gpu;
static const struct fused_ops *fused;
static uint32_t narrow;
static bool is_full_size;

/* The error of rounding that many times, at worst. */
static double roundings(double count)
{
    return count * (narrow == TROUPE_BFLOAT16 ? 0x1p-8 : 0x1p-11) + SUM_TOLERANCE;
}

static struct twins make(size_t rows, size_t columns, uint32_t type)
{
    return twins_make(&bench, rows, columns, type, 1);
}

static struct twins make_result(size_t rows, size_t columns, uint32_t flags)
{
    struct twins twins = make(rows, columns, TROUPE_FLOAT32);
    twins.cpu.flags = twins.gpu.flags = flags;
    return twins;
}

/* Its products with `terms` ordinary numbers sum to about 1. */
static struct twins make_small(size_t rows, size_t columns, size_t terms)
{
    return twins_make(&bench, rows, columns, narrow, 3 / sqrtf((float)terms));
}

static struct twins transposed(struct twins twins)
{
    return (struct twins){troupe_transposed(twins.cpu), troupe_transposed(twins.gpu)};
}

/* The cases. Each takes three sizes. */

static void multiply(struct twins c, struct twins a, struct twins b)
{
    cpu->ops->matmul(cpu, c.cpu, a.cpu, b.cpu);
    fused->multiply(gpu, &(struct product){c.gpu, a.gpu, b.gpu, .epilogue = EPILOGUE_NONE});
}

/* The three products with a tied table, and one whose factor must be rounded first. */
static void run_products(size_t rows, size_t width, size_t vocabulary)
{
    struct twins x = make(rows, width, narrow), table = make_small(vocabulary, width, width),
                 logits = make(rows, vocabulary, narrow);
    multiply(logits, x, transposed(table));
    assert_twins_close(&bench, logits, roundings(1), 1);

    logits = make_small(rows, vocabulary, rows);
    for (uint32_t flags = 0; flags <= TROUPE_ACCUMULATE; flags += TROUPE_ACCUMULATE) {
        struct twins table_gradient = make_result(vocabulary, width, flags);
        multiply(table_gradient, transposed(logits), x);
        assert_twins_close(&bench, table_gradient, SUM_TOLERANCE, 1);
    }

    struct twins floats = make(rows, vocabulary, TROUPE_FLOAT32);
    multiply(x, floats, make_small(vocabulary, width, vocabulary));
    assert_twins_close(&bench, x, roundings(4), 1);
}

static void run_linear(size_t rows, size_t in, size_t out)
{
    struct twins x = make(rows, in, narrow), weight = make_small(in, out, in), bias = make(1, out, narrow),
                 sum = make(rows, out, narrow), activated = make(rows, out, narrow);
    cpu->ops->matmul(cpu, sum.cpu, x.cpu, weight.cpu);
    cpu->ops->add_bias(cpu, sum.cpu, bias.cpu, false);
    cpu->ops->gelu(cpu, activated.cpu, sum.cpu);
    fused->multiply(
        gpu, &(struct product){activated.gpu, x.gpu, weight.gpu, EPILOGUE_BIAS_GELU, bias.gpu, sum.gpu});
    assert_twins_close(&bench, sum, roundings(2), 1);
    assert_twins_close(&bench, activated, roundings(3), 1);

    for (int round = 0; round < 2; round++) { /* the second has the same plan, and another pointer */
        bias = make(1, out, narrow);
        cpu->ops->matmul(cpu, sum.cpu, x.cpu, weight.cpu);
        cpu->ops->add_bias(cpu, sum.cpu, bias.cpu, false);
        fused->multiply(gpu, &(struct product){sum.gpu, x.gpu, weight.gpu, EPILOGUE_BIAS, .bias = bias.gpu});
        assert_twins_close(&bench, sum, roundings(2), 1);
    }

    struct twins residual = make_result(rows, out, TROUPE_ACCUMULATE), stream = make_result(rows, out, 0);
    fused->multiply(gpu, &(struct product){stream.gpu, x.gpu, weight.gpu, EPILOGUE_BIAS_RESIDUAL, bias.gpu,
                                           residual.gpu});
    cpu->ops->matmul(cpu, residual.cpu, x.cpu, weight.cpu);
    cpu->ops->add_bias(cpu, residual.cpu, bias.cpu, false);
    cpu->ops->convert(cpu, stream.cpu, residual.cpu);
    assert_twins_close(&bench, stream, SUM_TOLERANCE, 1);
}

static void run_linear_backward(size_t rows, size_t in, size_t out)
{
    struct twins gradient = make(rows, out, narrow), weight = make_small(in, out, out),
                 before_gelu = twins_make(&bench, rows, in, narrow, 4), x_gradient = make(rows, in, narrow),
                 weight_gradient = make_result(in, out, 0);
    multiply(weight_gradient, transposed(make_small(rows, in, rows)), gradient);
    assert_twins_close(&bench, weight_gradient, SUM_TOLERANCE, 1);

    cpu->ops->matmul(cpu, x_gradient.cpu, gradient.cpu, troupe_transposed(weight.cpu));
    cpu->ops->gelu_backward(cpu, x_gradient.cpu, before_gelu.cpu);
    fused->multiply(gpu, &(struct product){x_gradient.gpu, gradient.gpu, troupe_transposed(weight.gpu),
                                           EPILOGUE_GELU_BACKWARD, .extra = before_gelu.gpu});
    assert_twins_close(&bench, x_gradient, roundings(3), 1);
}

static void run_sums(size_t rows, size_t columns, size_t flags)
{
    for (int is_narrow = 0; is_narrow < 2; is_narrow++) {
        struct twins x = make(rows, columns, is_narrow ? narrow : TROUPE_FLOAT32),
                     sum = make_result(1, columns, (uint32_t)flags), rounded = make(rows, columns, narrow);
        cpu->ops->sum_rows(cpu, sum.cpu, x.cpu);
        cpu->ops->convert(cpu, rounded.cpu, x.cpu);
        fused->convert(gpu, rounded.gpu, fused->sum_rows(gpu, sum.gpu, x.gpu));
        assert_twins_close(&bench, sum, 1e-5, sqrt((double)rows));
        assert_twins_close(&bench, rounded, is_narrow ? 0 : roundings(1), 1e-4);
    }
}

/* There and back, with the CPU's bits. */
static void run_conversion(size_t rows, size_t columns, size_t scale)
{
    struct twins floats = twins_make(&bench, rows, columns, TROUPE_FLOAT32, (float)scale),
                 halves = make(rows, columns, narrow);
    troupe_matrix on_cpu = halves.cpu;
    on_cpu.type = narrow;
    cpu->ops->convert(cpu, on_cpu, floats.cpu);
    cpu->ops->convert(cpu, floats.cpu, on_cpu);
    gpu->ops->convert(gpu, halves.gpu, floats.gpu);
    gpu->ops->convert(gpu, floats.gpu, halves.gpu);
    assert_twins_close(&bench, floats, 0, 0);
}

/* A rate of 1/2 leaves one rounding, so both devices have the same bits to round again. */
static void run_update(size_t count, size_t unused, size_t also_unused)
{
    (void)unused, (void)also_unused;
    struct twins masters = make(1, count, TROUPE_FLOAT32), gradient = make(1, count, TROUPE_FLOAT32),
                 parameters = make(1, count, narrow), rounded = make(1, count, narrow);
    struct update_rule rule = {UPDATE_SGD, 1, INFINITY, .rounded_type = narrow};
    struct update_span span = {masters.cpu.data, gradient.cpu.data, .count = count, .rate = 0.5F,
                               .shrink = 1};
    cpu->ops->update(cpu, &rule, &span, 1);
    rounded.cpu.type = narrow;
    cpu->ops->convert(cpu, rounded.cpu, masters.cpu);
    cpu->ops->convert(cpu, parameters.cpu, rounded.cpu);

    span.parameters = masters.gpu.data;
    span.gradient = gradient.gpu.data;
    span.rounded = parameters.gpu.data;
    gpu->ops->update(gpu, &rule, &span, 1);
    assert_twins_close(&bench, masters, 0, 0);
    assert_twins_close(&bench, parameters, 0, 0);
}

/* The rows' mean is far from 0, where a careless variance would cancel. */
static void run_layer_norm(size_t rows, size_t columns, size_t flags)
{
    struct twins x = make(rows, columns, TROUPE_FLOAT32), out = make(rows, columns, narrow),
                 gain = make(1, columns, narrow), bias = make(1, columns, narrow);
    for (size_t i = 0; i < rows * x.cpu.stride; i++)
        ((float *)x.cpu.data)[i] += 64;
    twins_share(&bench, x);
    cpu->ops->layer_norm(cpu, &(struct layer_norm){out.cpu, x.cpu, gain.cpu, .bias = bias.cpu});
    fused->layer_norm(gpu, &(struct layer_norm){out.gpu, x.gpu, gain.gpu, .bias = bias.gpu});
    assert_twins_close(&bench, out, roundings(1), 1);

    struct twins gradient = make(rows, columns, narrow),
                 x_gradient = make_result(rows, columns, (uint32_t)flags),
                 gain_gradient = make_result(1, columns, (uint32_t)flags),
                 bias_gradient = make_result(1, columns, TROUPE_ACCUMULATE - (uint32_t)flags);
    cpu->ops->sum_rows(cpu, bias_gradient.cpu, gradient.cpu);
    cpu->ops->layer_norm_backward(cpu, &(struct layer_norm){gradient.cpu, x.cpu, gain.cpu, bias.cpu,
                                                            x_gradient.cpu, gain_gradient.cpu});
    fused->layer_norm_backward(
        gpu, &(struct layer_norm){gradient.gpu, x.gpu, gain.gpu, bias.gpu, x_gradient.gpu, gain_gradient.gpu},
        bias_gradient.gpu);
    assert_twins_close(&bench, x_gradient, SUM_TOLERANCE, 1);
    assert_twins_close(&bench, gain_gradient, SUM_TOLERANCE, sqrt((double)rows));
    assert_twins_close(&bench, bias_gradient, 1e-5, sqrt((double)rows));
}

static void run_attention(size_t length, size_t heads, size_t head_size)
{
    size_t rows = (is_full_size ? 8 : 2) * length, width = heads * head_size;
    struct twins qkv = twins_make(&bench, rows, 3 * width, narrow, 2), out = make(rows, width, narrow),
                 out_gradient = make(rows, width, narrow), qkv_gradient = make(rows, 3 * width, narrow);
    struct fused_attention task = {
        out.gpu, qkv.gpu, out_gradient.gpu, qkv_gradient.gpu, make(rows, heads, TROUPE_FLOAT32).gpu.data,
        heads,   length};
    cpu->ops->attention(cpu, &(struct attention){out.cpu, qkv.cpu, .heads = heads, length});
    fused->attention(gpu, &task);
    assert_twins_close(&bench, out, roundings(3), 1);

    cpu->ops->attention_backward(
        cpu, &(struct attention){out_gradient.cpu, qkv.cpu, qkv_gradient.cpu, heads, length});
    fused->attention_backward(gpu, &task);
    assert_twins_close(&bench, qkv_gradient, roundings(6), 1);
}

/* Logits that are all rounded to whole numbers have ties. */
static void run_loss(size_t rows, size_t classes, size_t has_ties)
{
    const float weight = 1024; /* as a loss scale would, it keeps fp16 from its smallest numbers */
    struct twins logits = twins_make(&bench, rows, classes, narrow, 4),
                 labels = twins_make_tokens(&bench, rows, 1, classes),
                 gradient = has_ties ? logits : make(rows, classes, narrow);
    for (size_t i = 0; has_ties && i < rows * logits.cpu.stride; i++)
        ((float *)logits.cpu.data)[i] = fminf(2, roundf(((float *)logits.cpu.data)[i]));
    twins_share(&bench, logits);

    struct score expected = {0}, found = {0}, *on_gpu = NULL;
    struct error err;
    assert_int_equal(device_arena_allocate(&bench.gpu, sizeof found, &on_gpu, &err), STATUS_OK);
    cpu->ops->cross_entropy(cpu, &(struct loss){gradient.cpu, logits.cpu, labels.cpu, weight, &expected});
    fused->cross_entropy(gpu, &(struct loss){gradient.gpu, logits.gpu, labels.gpu, weight, on_gpu});
    assert_twins_close(&bench, gradient, roundings(1), 1e-3);

    assert_int_equal(gpu->ops->download(gpu, &found, on_gpu, sizeof found, &err), STATUS_OK);
    assert_true(fabs(found.loss - expected.loss) <= 1e-5 * expected.loss);
    assert_true(found.correct == expected.correct);
}

/* It adds in the CPU's order, so the bits are the same. */
static void run_embedding(size_t length, size_t width, size_t vocabulary)
{
    size_t samples = is_full_size ? 8 : 3;
    struct twins tokens = twins_make_tokens(&bench, samples, length, vocabulary),
                 gradient = make(samples * length, width, TROUPE_FLOAT32);
    for (uint32_t flags = 0; flags <= TROUPE_ACCUMULATE; flags += TROUPE_ACCUMULATE) {
        struct twins table = make_result(vocabulary, width, flags),
                     positions = make_result(length + 2, width, flags);
        cpu->ops->embed_backward(cpu,
                                 &(struct embedding){gradient.cpu, tokens.cpu, table.cpu, positions.cpu});
        fused->embed_backward(gpu, &(struct embedding){gradient.gpu, tokens.gpu, table.gpu, positions.gpu});
        assert_twins_close(&bench, table, 0, 0);
        assert_twins_close(&bench, positions, 0, 0);
    }
}

/* The tests */

struct test {
    const char *name;
    void (*run)(size_t a, size_t b, size_t c);
    size_t small[4][3]; /* each is run aligned, and the first also skewed */
    size_t full[3][3];  /* GPT-2's. The vocabulary gets one sequence, for the CPU's sake. */
};

static const struct test tests[] = {
    {"fused_products", run_products, {{9, 16, 43}, {1, 1, 1}, {37, 35, 40}}, {{1024, 768, 50257}}},
    {"fused_linear", run_linear, {{19, 24, 72}, {5, 3, 9}}, {{8192, 768, 3072}, {8192, 3072, 768}}},
    {"fused_linear_backward",
     run_linear_backward,
     {{19, 72, 24}, {5, 9, 3}},
     {{8192, 3072, 768}, {8192, 768, 2304}}},
    {"fused_sums",
     run_sums,
     {{700, 72, 0}, {1, 1, 0}, {300, 13, TROUPE_ACCUMULATE}},
     {{8192, 768, 0}, {8192, 3072, TROUPE_ACCUMULATE}}},
    {"fused_conversion", run_conversion, {{1, 2056, 1000}, {1, 13, 1}, {3, 16, 1}}, {{1, 1 << 22, 1}}},
    {"fused_update", run_update, {{2059, 0, 0}, {3, 0, 0}}, {{1 << 22, 0, 0}}},
    {"fused_layer_norm",
     run_layer_norm,
     {{21, 40, TROUPE_ACCUMULATE}, {3, 1048, 0}, {9, 13, 0}, {4101, 8, TROUPE_ACCUMULATE}},
     {{8192, 768, TROUPE_ACCUMULATE}}},
    {"fused_attention", run_attention, {{19, 3, 8}, {1, 1, 8}, {7, 2, 5}}, {{1024, 12, 64}}},
    {"fused_loss",
     run_loss,
     {{9, 61, true}, {2, 8203, false}, {3, 1, false}, {515, 300, true}},
     {{1024, 50257, false}, {16, 50257, true}}},
    {"fused_embedding", run_embedding, {{23, 136, 11}, {1, 1, 2}, {5, 1032, 40}}, {{1024, 768, 50257}}},
};

static void run_case(const struct test *test, const size_t sizes[3], bool is_skewed)
{
    bench.is_skewed = is_skewed;
    bench.rng = (struct rng){.seed = sizes[0]};
    test->run(sizes[0], sizes[1], sizes[2]);
    device_arena_release(&bench.cpu);
    device_arena_release(&bench.gpu);
}

static void run_cases(void **state)
{
    const struct test *test = *state;
    size_t fallbacks = fused->fallbacks(gpu);
    bench.worst = 0;
    if (is_full_size) {
        for (size_t i = 0; i < COUNT_OF(test->full) && test->full[i][0]; i++)
            run_case(test, test->full[i], false);
        assert_int_equal(fused->fallbacks(gpu), fallbacks);
    } else {
        run_case(test, test->small[0], true);
        for (size_t i = 0; i < COUNT_OF(test->small) && test->small[i][0]; i++)
            run_case(test, test->small[i], false);
    }
    print_message("the largest difference is %.0f%% of its tolerance\n", 100 * bench.worst);
}

static enum status open_devices(const struct device_ops *ops, bool is_exact, struct error *err)
{
    int cores = is_full_size ? machine_cores() : 1;
    enum status status =
        cpu_device.open(&(struct device_settings){cores, cores, .precision = TROUPE_FLOAT32}, &cpu, err);
    if (status == STATUS_OK)
        status = ops->open(&(struct device_settings){1, 1, .precision = narrow}, &gpu, err);
    if (status == STATUS_OK)
        status = ops->reserve(gpu, 0, err);
    bench = (struct bench){.cpu = {.device = cpu}, .gpu = {.device = gpu}};
    return status == STATUS_OK ? fused->start(gpu, is_exact, err) : status;
}

static int run_at_precision(const struct device_ops *ops, uint32_t type, bool is_exact)
{
    struct error err;
    narrow = type;
    if (open_devices(ops, is_exact, &err) != STATUS_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }

    struct CMUnitTest group[COUNT_OF(tests)];
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        group[i] = (struct CMUnitTest){tests[i].name, run_cases, .initial_state = (void *)&tests[i]};
    int failures = cmocka_run_group_tests(group, NULL, NULL);
    gpu->ops->close(gpu);
    cpu->ops->close(cpu);
    return failures;
}

/* fp16 runs in exact mode, so that both of cuDNN's backward passes are covered. That mode needs an engine. */
int test_fused_kernels(const struct device_ops *ops, bool at_full_size)
{
    if (!ops->fused) {
        fprintf(stderr, "this build has no fused kernels\n");
        return 1;
    }

    fused = ops->fused;
    is_full_size = at_full_size;
    return run_at_precision(ops, TROUPE_BFLOAT16, false) +
           run_at_precision(ops, TROUPE_FLOAT16, !getenv("SIM_NO_ALGORITHMS"));
}
