/* Causal attention, one head of one sample at a time, and a strip of its queries at a time. A strip's weights
 * against the keys up to its end are all that exists of the square, so memory grows linearly with the
 * context, and most of the masked half is never computed. */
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
    size_t member;
    struct range rows, columns;
    troupe_matrix weights, slopes;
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
    cpu_multiply(head->task->cpu, head->member, c, a, b);
}

static float scale_of(const struct head *head)
{
    return 1 / sqrtf((float)head->columns.count);
}

static troupe_matrix weigh(const struct head *head, struct range strip, struct range seen)
{
    troupe_matrix qkv = head->task->attention->qkv, weights = head->weights;
    weights.rows = strip.count;
    weights.columns = seen.count;
    multiply(head, weights, part_of(head, qkv, QUERIES, strip),
             troupe_transposed(part_of(head, qkv, KEYS, seen)));

    for (size_t i = 0; i < strip.count; i++) {
        float *row = matrix_at(weights, i, 0);
        size_t visible = strip.first + i + 1;
        size_t whole =
            size_min(round_up(visible, CACHE_LINE), seen.count); /* a ragged end would go a float at a time */
        for (size_t j = visible; j < whole; j++)
            row[j] = -INFINITY;
        head->task->cpu->kernels->rows->softmax(row, row, whole, scale_of(head), 1);
        memset(row + visible, 0, (seen.count - visible) * sizeof *row);
    }
    return weights;
}

static void attend(const struct head *head, struct range strip, struct range seen)
{
    const struct attention *attention = head->task->attention;
    multiply(head, part_of(head, attention->out, 0, strip), weigh(head, strip, seen),
             part_of(head, attention->qkv, VALUES, seen));
}

static void attend_backward(const struct head *head, struct range strip, struct range seen)
{
    const struct attention *attention = head->task->attention;
    troupe_matrix weights = weigh(head, strip, seen), slopes = weights,
                  out = part_of(head, attention->out, 0, strip);
    slopes.data = head->slopes.data;
    multiply(head, slopes, out, troupe_transposed(part_of(head, attention->qkv, VALUES, seen)));
    for (size_t i = 0; i < strip.count; i++)
        head->task->cpu->kernels->rows->softmax_backward(matrix_at(slopes, i, 0), matrix_at(weights, i, 0),
                                                         seen.count, scale_of(head));

    troupe_matrix keys = part_of(head, attention->qkv_gradient, KEYS, seen),
                  values = part_of(head, attention->qkv_gradient, VALUES, seen);
    keys.flags = values.flags = seen.count < head->rows.count ? TROUPE_ACCUMULATE : 0;
    multiply(head, part_of(head, attention->qkv_gradient, QUERIES, strip), slopes,
             part_of(head, attention->qkv, KEYS, seen));
    multiply(head, keys, troupe_transposed(slopes), part_of(head, attention->qkv, QUERIES, strip));
    multiply(head, values, troupe_transposed(weights), out);
}

/* The last strip comes first: it sees every key, and so writes all of their gradients. */
static void run_heads(void *context, size_t member, size_t members)
{
    const struct attention_task *task = context;
    const struct attention *attention = task->attention;
    size_t length = attention->length, area = STRIP * task->stride;
    struct head head = {
        task, member, .weights = matrix_over(task->workspace + 2 * member * area, STRIP, task->stride),
        .slopes = matrix_over(task->workspace + (2 * member + 1) * area, STRIP, task->stride)};

    struct range ours = range_split(attention->out.rows / length * attention->heads, member, members);
    for (size_t i = ours.first; i < ours.first + ours.count; i++) {
        head.rows = (struct range){i / attention->heads * length, length};
        head.columns = (struct range){i % attention->heads * task->size, task->size};
        for (size_t end = length; end > 0; end -= size_min(STRIP, end)) {
            struct range strip = {end - size_min(STRIP, end), size_min(STRIP, end)};
            (attention->qkv_gradient.data ? attend_backward : attend)(&head, strip, (struct range){0, end});
        }
    }
}

/* With a `qkv_gradient`, it goes backward. */
void cpu_attention(struct device *device, const struct attention *attention)
{
    struct cpu *cpu = cpu_of(device);
    struct attention_task task = {cpu, attention, attention->out.columns / attention->heads,
                                  .stride = round_up(attention->length, CACHE_LINE) | CACHE_LINE};
    task.workspace = cpu_workspace(cpu, WORKSPACE_KERNEL, cpu->threads * 2 * STRIP * task.stride);
    team_run(cpu->team, attention->out.rows * attention->length * attention->out.columns, PRODUCT_GRAIN,
             run_heads, &task);
}
