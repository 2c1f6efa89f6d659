#include "tests/gpu/twins.h"

#include "base/floats.h"
#include "base/numbers.h"

#include <math.h>

static size_t length_of(troupe_matrix matrix)
{
    return matrix.rows * matrix.stride;
}

static void *allocate(struct device_arena *arena, size_t bytes)
{
    void *memory = NULL;
    struct error err;
    if (device_arena_allocate(arena, bytes, &memory, &err) != STATUS_OK)
        fail_msg("%s", err.message);
    return memory;
}

static struct twins allocate_twins(struct bench *bench, size_t rows, size_t columns, size_t stride,
                                   uint32_t type)
{
    size_t skew = bench->is_skewed * type_size(type);
    struct twins twins = {{NULL, rows, columns, stride, .type = type_size(type) == 2 ? TROUPE_FLOAT32 : type},
                          {NULL, rows, columns, stride, .type = type}};
    twins.cpu.data = allocate(&bench->cpu, rows * stride * sizeof(float));
    twins.gpu.data = (char *)allocate(&bench->gpu, skew + rows * stride * type_size(type)) + skew;
    return twins;
}

static float widen(uint16_t bits, uint32_t type)
{
    return type == TROUPE_BFLOAT16 ? float_from_bfloat(bits) : float_from_half(bits);
}

void twins_share(struct bench *bench, struct twins twins)
{
    size_t length = length_of(twins.cpu);
    uint32_t type = twins.gpu.type;
    float *values = twins.cpu.data;
    if (type_size(type) == sizeof *values) {
        device_upload(bench->gpu.device, twins.gpu.data, values, length * sizeof *values);
        return;
    }

    uint16_t *halves = memory_new(length, sizeof *halves);
    for (size_t i = 0; i < length; i++) {
        halves[i] = type == TROUPE_BFLOAT16 ? bfloat_from_float(values[i]) : half_from_float(values[i]);
        values[i] = widen(halves[i], type);
    }
    device_upload(bench->gpu.device, twins.gpu.data, halves, length * sizeof *halves);
    free(halves);
}

struct twins twins_make(struct bench *bench, size_t rows, size_t columns, uint32_t type, float scale)
{
    size_t stride = round_up(columns + 1, 8) + bench->is_skewed;
    struct twins twins = allocate_twins(bench, rows, columns, stride, type);
    for (size_t i = 0; i < length_of(twins.cpu); i++)
        ((float *)twins.cpu.data)[i] = scale * rng_float(&bench->rng);
    twins_share(bench, twins);
    return twins;
}

struct twins twins_make_tokens(struct bench *bench, size_t rows, size_t columns, size_t limit)
{
    struct twins twins = allocate_twins(bench, rows, columns, columns, TROUPE_INT32);
    for (size_t i = 0; i < length_of(twins.cpu); i++) /* low ones are frequent, as in text */
        ((int32_t *)twins.cpu.data)[i] = (int32_t)rng_below(&bench->rng, i % 2 ? limit : size_min(limit, 3));
    twins_share(bench, twins);
    return twins;
}

void twins_compare(struct bench *bench, struct twins twins, double tolerance, double typical,
                   const char *name)
{
    size_t length = length_of(twins.gpu), stride = twins.gpu.stride, size = type_size(twins.gpu.type);
    void *stored = memory_new(length, size);
    struct error err;
    struct device *gpu = bench->gpu.device;
    if (gpu->ops->download(gpu, stored, twins.gpu.data, length * size, &err) != STATUS_OK)
        fail_msg("%s", err.message);

    for (size_t i = 0; i < length; i++) {
        double found = size == 2 ? widen(((uint16_t *)stored)[i], twins.gpu.type) : ((float *)stored)[i],
               expected = ((float *)twins.cpu.data)[i];
        if (found == expected)
            continue;

        double allowed = i % stride < twins.gpu.columns ? tolerance * (fabs(expected) + typical) : 0;
        if (!(fabs(found - expected) <= allowed))
            fail_msg("%s[%zu][%zu], of [%zu, %zu], is %.9g on the GPU, and %.9g on the CPU", name, i / stride,
                     i % stride, twins.gpu.rows, twins.gpu.columns, found, expected);
        bench->worst = fmax(bench->worst, fabs(found - expected) / allowed);
    }
    free(stored);
}
