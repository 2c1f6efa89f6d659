/* The CPU device: its memory, and the kernels over flat buffers. */
#include "worker/device/cpu/cpu.h"

#include "base/event_count.h"
#include "base/machine.h"
#include "worker/device/cpu/blas.h"
#include "worker/device/cpu/internal.h"

#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

/* Adam's moments decay into denormal numbers, which cost a hundred cycles each on many processors. */
static void flush_denormals(void)
{
#if defined(__x86_64__)
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
}

static enum status cpu_allocate(struct device *device, size_t bytes, void **out, struct error *err)
{
    struct cpu *cpu = cpu_of(device);
    enum status status = pages_map(bytes, out, err);
    if (status == STATUS_OK)
        *APPEND(cpu->blocks, cpu->block_count) = (struct block){*out, bytes};
    return status;
}

static void cpu_release(struct device *device, void *memory)
{
    struct cpu *cpu = cpu_of(device);
    struct block *block = cpu->blocks;
    while (block->pages != memory)
        block++;
    pages_unmap(block->pages, block->bytes);
    *block = cpu->blocks[--cpu->block_count];
}

static void cpu_close(struct device *device)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_destroy(cpu->thread_pool);
    for (size_t i = 0; i < cpu->block_count; i++)
        pages_unmap(cpu->blocks[i].pages, cpu->blocks[i].bytes);
    for (size_t i = 0; i < WORKSPACE_COUNT; i++)
        free(cpu->workspaces[i].floats);
    free(cpu->blocks);
    free(cpu->partial_sums);
    free(cpu);
}

static enum status cpu_open(const struct device_settings *settings, struct device **out, struct error *err)
{
    struct cpu *cpu = memory_new(1, sizeof *cpu);
    cpu->device = (struct device){.ops = &cpu_device, .name = "cpu"};
    cpu->threads = (size_t)settings->threads;
    cpu->partial_sums = memory_new(cpu->threads, sizeof *cpu->partial_sums);
    flush_denormals();

    void *scratch = NULL;
    enum status status =
        cpu_allocate(&cpu->device, cpu->threads * THIN_SCRATCH_FLOATS * sizeof(float), &scratch, err);
    cpu->scratch = scratch;
    if (status == STATUS_OK)
        status = kernel_set_choose(&cpu->kernels, err);
    if (status == STATUS_OK)
        status = thread_pool_create(cpu->threads, event_count_spin_time(settings->node_threads),
                                    &cpu->thread_pool, err);
    if (status != STATUS_OK) {
        cpu_close(&cpu->device);
        return status;
    }

    *out = &cpu->device;
    return STATUS_OK;
}

void cpu_name_kernels(struct text *out)
{
    struct error err;
    const struct kernel_set *chosen;
    text_printf(out, "%s+%s", kernel_set_choose(&chosen, &err) == STATUS_OK ? chosen->name : "none",
                blas_name());
}

enum status cpu_describe(struct text *out, struct error *err)
{
    const struct kernel_set *chosen, *sets[KERNEL_SET_COUNT];
    enum status status = kernel_set_choose(&chosen, err);
    if (status != STATUS_OK)
        return status;

    text_printf(out, "%d cores, %s of memory; kernels %s (of", machine_cores(),
                format_bytes(machine_memory()).string, chosen->name);
    for (size_t i = 0, count = kernel_sets_usable(sets); i < count; i++)
        text_printf(out, "%s %s", i ? "," : "", sets[i]->name);
    text_printf(out, "); BLIS %s", blas_name());
    return STATUS_OK;
}

static size_t cpu_peak_memory(struct device *device)
{
    (void)device;
    return machine_peak_resident();
}

static enum status cpu_reserve(struct device *device, size_t bytes, struct error *err)
{
    (void)device, (void)bytes, (void)err;
    return STATUS_OK;
}

static void *cpu_stage(struct device *device, void *destination, size_t bytes)
{
    (void)device, (void)bytes;
    return destination;
}

static void cpu_upload(struct device *device)
{
    (void)device; /* what was staged is already in place */
}

static enum status cpu_download(struct device *device, void *host, const void *source, size_t bytes,
                                struct error *err)
{
    (void)device, (void)err;
    if (bytes > 0)
        memcpy(host, source, bytes);
    return STATUS_OK;
}

static void cpu_zero(struct device *device, void *memory, size_t bytes)
{
    (void)device;
    memset(memory, 0, bytes);
}

static void cpu_copy(struct device *device, float *destination, const float *source, size_t count,
                     bool accumulate)
{
    if (accumulate)
        cpu_of(device)->kernels->add(destination, source, count);
    else
        memcpy(destination, source, count * sizeof *source);
}

struct lerp_task {
    const struct kernel_set *kernels;
    float *to;
    troupe_matrix from;
    float weight;
};

static void run_lerp(void *context, size_t thread, size_t threads)
{
    enum { RUN = 4096 };
    const struct lerp_task *task = context;
    struct range part = split_cache_lines(task->from.columns, thread, threads);
    for (size_t at = part.first, end = at + part.count; at < end; at += RUN) {
        float widened[RUN];
        const void *from = matrix_address(task->from, 0, at);
        size_t count = size_min(RUN, end - at);
        if (task->from.type != TROUPE_FLOAT32) {
            task->kernels->widen(widened, from, count, task->from.type);
            from = widened;
        }
        task->kernels->lerp(task->to + at, from, count, task->weight);
    }
}

static void cpu_lerp(struct device *device, float *to, troupe_matrix from, float weight)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_run(cpu->thread_pool, from.columns, ELEMENT_GRAIN, run_lerp,
                    &(struct lerp_task){cpu->kernels, to, from, weight});
}

struct squares_task {
    struct cpu *cpu;
    const float *values;
    size_t count;
};

static void run_squares(void *context, size_t thread, size_t threads)
{
    const struct squares_task *task = context;
    struct range part = split_cache_lines(task->count, thread, threads);
    task->cpu->partial_sums[thread] = task->cpu->kernels->sum_squares(task->values + part.first, part.count);
}

static void cpu_add_squares(struct device *device, double *total, const float *values, size_t count)
{
    struct cpu *cpu = cpu_of(device);
    memset(cpu->partial_sums, 0, cpu->threads * sizeof *cpu->partial_sums);
    thread_pool_run(cpu->thread_pool, count, ELEMENT_GRAIN, run_squares,
                    &(struct squares_task){cpu, values, count});
    for (size_t thread = 0; thread < cpu->threads; thread++)
        *total += cpu->partial_sums[thread];
}

static void cpu_bin_squares(struct device *device, double bins[SQUARES_BINS], const float *values,
                            size_t count)
{
    for (size_t at = 0; at < count; at += SQUARES_BLOCK) {
        union {
            float value;
            uint32_t bits;
        } sum = {cpu_of(device)->kernels->block_squares(values + at)};
        bins[(sum.bits >> SQUARES_BIN_SHIFT) % SQUARES_BINS] += sum.value;
    }
}

struct update_task {
    const struct cpu *cpu;
    const struct update_rule *rule;
    const struct update_span *spans;
    size_t count;
};

static void run_update(void *context, size_t thread, size_t threads)
{
    const struct update_task *task = context;
    for (size_t i = 0; i < task->count; i++) {
        struct update_span span = task->spans[i];
        struct range part = split_cache_lines(span.count, thread, threads);
        span.count = part.count;
        span.parameters += part.first;
        span.gradient += part.first;
        if (span.first_moment)
            span.first_moment += part.first;
        if (span.second_moment)
            span.second_moment += part.first;
        task->cpu->kernels->update(task->rule, &span, task->rule->others_read || threads > 1);
    }
}

static void cpu_update(struct device *device, const struct update_rule *rule, const struct update_span *spans,
                       size_t count)
{
    size_t elements = 0;
    for (size_t i = 0; i < count; i++)
        elements += spans[i].count;

    struct cpu *cpu = cpu_of(device);
    thread_pool_run(cpu->thread_pool, elements, ELEMENT_GRAIN, run_update,
                    &(struct update_task){cpu, rule, spans, count});
}

const struct device_ops cpu_device = {
    .is_host = true,
    .open = cpu_open,
    .close = cpu_close,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .peak_memory = cpu_peak_memory,
    .reserve = cpu_reserve,
    .stage = cpu_stage,
    .upload = cpu_upload,
    .download = cpu_download,
    .zero = cpu_zero,
    .copy = cpu_copy,
    .lerp = cpu_lerp,
    .add_squares = cpu_add_squares,
    .bin_squares = cpu_bin_squares,
    .update = cpu_update,
    .matmul = cpu_matmul,
    .add_bias = cpu_add_bias,
    .relu_backward = cpu_relu_backward,
    .sum_rows = cpu_sum_rows,
    .cross_entropy = cpu_cross_entropy,
    .squared_error = cpu_squared_error,
    .convert = cpu_convert,
    .embed = cpu_embed,
    .embed_backward = cpu_embed_backward,
    .layer_norm = cpu_layer_norm,
    .layer_norm_backward = cpu_layer_norm_backward,
    .gelu = cpu_gelu,
    .gelu_backward = cpu_gelu_backward,
    .attention = cpu_attention,
    .attention_backward = cpu_attention,
};
