/* Causal attention, one head of one sample at a time, and a strip of its queries at a time. Only one strip of
 * the attention matrix exists at a time, against the keys up to the strip's end, so memory grows linearly
 * with the context, and most of the masked half is never computed. */
#include "worker/device/cpu/internal.h"

#include <math.h>
#include <string.h>

enum { STRIP = 48 }; /* a multiple of thin.c's tile, and of a vector */

struct attention_task {
    const struct cpu *cpu;
    const struct attention *attention;
    size_t size;      /* of a head */
    size_t stride;    /* of the weights */
    float *workspace; /* 2 strips for each thread */
};

/* One head of one sample, as a thread works on it. */
struct head {
    const struct attention_task *task;
    size_t thread;
    struct range rows, columns;
    troupe_matrix weights, weights_grad;
};

enum part { QUERIES, KEYS, VALUES };

/* `strip` counts from the sample's first row. */
static troupe_matrix part_of(const struct head *head, troupe_matrix matrix, enum part part,
                             struct range strip)
{
    struct range columns = {head->columns.first + part * head->task->attention->out.columns,
                            head->columns.count};
    matrix.flags = 0;
    return matrix_columns(matrix_rows(matrix, (struct range){head->rows.first + strip.first, strip.count}),
                          columns);
}

static void multiply(const struct head *head, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    cpu_multiply(head->task->cpu, head->thread, c, a, b);
}

static float scale_of(const struct head *head)
{
    return 1 / sqrtf((float)head->columns.count);
}

static troupe_matrix compute_weights(const struct head *head, struct range strip, struct range keys_seen)
{
    troupe_matrix qkv = head->task->attention->qkv, weights = head->weights;
    weights.rows = strip.count;
    weights.columns = keys_seen.count;
    multiply(head, weights, part_of(head, qkv, QUERIES, strip),
             troupe_transposed(part_of(head, qkv, KEYS, keys_seen)));

    for (size_t i = 0; i < strip.count; i++) {
        float *row = matrix_at(weights, i, 0);
        size_t visible = strip.first + i + 1;
        size_t whole = size_min(round_up(visible, CACHE_LINE),
                                keys_seen.count); /* a ragged end would go a float at a time */
        for (size_t j = visible; j < whole; j++)
            row[j] = -INFINITY;
        head->task->cpu->kernels->rows->softmax(row, row, whole, scale_of(head), 1);
        memset(row + visible, 0, (keys_seen.count - visible) * sizeof *row);
    }
    return weights;
}

static void run_background(const struct head *head, struct range strip, struct range keys_seen)
{
    const struct attention *attention = head->task->attention;
    multiply(head, part_of(head, attention->out, 0, strip), compute_weights(head, strip, keys_seen),
             part_of(head, attention->qkv, VALUES, keys_seen));
}

static void attend_backward(const struct head *head, struct range strip, struct range keys_seen)
{
    const struct attention *attention = head->task->attention;
    troupe_matrix weights = compute_weights(head, strip, keys_seen), weights_grad = weights,
                  out = part_of(head, attention->out, 0, strip);
    weights_grad.data = head->weights_grad.data;
    multiply(head, weights_grad, out, troupe_transposed(part_of(head, attention->qkv, VALUES, keys_seen)));
    for (size_t i = 0; i < strip.count; i++)
        head->task->cpu->kernels->rows->softmax_backward(
            matrix_at(weights_grad, i, 0), matrix_at(weights, i, 0), keys_seen.count, scale_of(head));

    troupe_matrix keys = part_of(head, attention->qkv_gradient, KEYS, keys_seen),
                  values = part_of(head, attention->qkv_gradient, VALUES, keys_seen);
    keys.flags = values.flags = keys_seen.count < head->rows.count ? TROUPE_ACCUMULATE : 0;
    multiply(head, part_of(head, attention->qkv_gradient, QUERIES, strip), weights_grad,
             part_of(head, attention->qkv, KEYS, keys_seen));
    multiply(head, keys, troupe_transposed(weights_grad), part_of(head, attention->qkv, QUERIES, strip));
    multiply(head, values, troupe_transposed(weights), out);
}

/* The last strip comes first: it sees every key, and so writes all of their gradients. */
static void run_heads(void *context, size_t thread, size_t threads)
{
    const struct attention_task *task = context;
    const struct attention *attention = task->attention;
    size_t length = attention->length, area = STRIP * task->stride;
    struct head head = {
        task, thread, .weights = matrix_over(task->workspace + 2 * thread * area, STRIP, task->stride),
        .weights_grad = matrix_over(task->workspace + (2 * thread + 1) * area, STRIP, task->stride)};

    struct range ours = range_split(attention->out.rows / length * attention->heads, thread, threads);
    for (size_t i = ours.first; i < ours.first + ours.count; i++) {
        head.rows = (struct range){i / attention->heads * length, length};
        head.columns = (struct range){i % attention->heads * task->size, task->size};
        for (size_t end = length; end > 0; end -= size_min(STRIP, end)) {
            struct range strip = {end - size_min(STRIP, end), size_min(STRIP, end)};
            (attention->qkv_gradient.data ? attend_backward : run_background)(&head, strip,
                                                                              (struct range){0, end});
        }
    }
}

/* With a `qkv_gradient`, this is the backward pass. */
void cpu_attention(struct device *device, const struct attention *attention)
{
    struct cpu *cpu = cpu_of(device);
    struct attention_task task = {cpu, attention, attention->out.columns / attention->heads,
                                  .stride = round_up(attention->length, CACHE_LINE) | CACHE_LINE};
    task.workspace = cpu_workspace(cpu, WORKSPACE_KERNEL, cpu->threads * 2 * STRIP * task.stride);
    thread_pool_run(cpu->thread_pool, attention->out.rows * attention->length * attention->out.columns,
                    PRODUCT_GRAIN, run_heads, &task);
}
