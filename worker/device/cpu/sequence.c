/* Embeddings and layer norms. */
#include "worker/device/cpu/internal.h"

#include <string.h>

static size_t token_at(const struct embedding *embedding, size_t row)
{
    return (size_t)((const int32_t *)embedding->tokens.data)[row];
}

static void clear_unless_added_to(troupe_matrix matrix, struct range rows)
{
    for (size_t row = rows.first; !(matrix.flags & TROUPE_ACCUMULATE) && row < rows.first + rows.count; row++)
        memset(matrix_at(matrix, row, 0), 0, matrix.columns * sizeof(float));
}

void cpu_embed(struct device *device, const struct embedding *embedding)
{
    struct cpu *cpu = cpu_of(device);
    size_t length = embedding->tokens.columns;
    troupe_matrix positions =
        cpu_as_floats(cpu, WORKSPACE_FIRST, matrix_rows(embedding->positions, (struct range){0, length}));
    for (size_t row = 0; row < embedding->out.rows; row++) {
        troupe_matrix out = matrix_rows(embedding->out, (struct range){row, 1});
        out.flags = 0;
        cpu_convert(device, out, matrix_rows(embedding->table, (struct range){token_at(embedding, row), 1}));
        cpu->kernels->add(out.data, matrix_at(positions, row % length, 0), out.columns);
    }
}

void cpu_embed_backward(struct device *device, const struct embedding *embedding)
{
    const struct kernel_set *kernels = cpu_of(device)->kernels;
    clear_unless_added_to(embedding->table, (struct range){0, embedding->table.rows});
    clear_unless_added_to(embedding->positions, (struct range){0, embedding->positions.rows});
    for (size_t row = 0; row < embedding->out.rows; row++) {
        const float *gradient = matrix_at(embedding->out, row, 0);
        kernels->add(matrix_at(embedding->table, token_at(embedding, row), 0), gradient,
                     embedding->out.columns);
        kernels->add(matrix_at(embedding->positions, row % embedding->tokens.columns, 0), gradient,
                     embedding->out.columns);
    }
}

struct norm_task {
    const struct row_kernels *kernels;
    struct layer_norm norm;
    troupe_matrix gain_parts; /* a row for each thread */
};

static void run_layer_norm(void *context, size_t thread, size_t threads)
{
    const struct norm_task *task = context;
    const struct layer_norm *norm = &task->norm;
    struct range rows = range_split(norm->x.rows, thread, threads);
    for (size_t row = rows.first; row < rows.first + rows.count; row++)
        task->kernels->layer_norm(matrix_at(norm->out, row, 0), matrix_at(norm->x, row, 0), norm->gain.data,
                                  norm->bias.data, norm->x.columns);
}

void cpu_layer_norm(struct device *device, const struct layer_norm *norm)
{
    struct cpu *cpu = cpu_of(device);
    struct norm_task task = {cpu->kernels->rows, .norm = *norm};
    task.norm.gain = cpu_as_floats(cpu, WORKSPACE_FIRST, norm->gain);
    task.norm.bias = cpu_as_floats(cpu, WORKSPACE_SECOND, norm->bias);
    thread_pool_run(cpu->thread_pool, norm->x.rows * norm->x.columns, ELEMENT_GRAIN, run_layer_norm, &task);
}

static void run_layer_norm_backward(void *context, size_t thread, size_t threads)
{
    const struct norm_task *task = context;
    const struct layer_norm *norm = &task->norm;
    struct range rows = range_split(norm->x.rows, thread, threads);
    clear_unless_added_to(norm->x_gradient, rows);
    for (size_t row = rows.first; row < rows.first + rows.count; row++)
        task->kernels->layer_norm_backward(
            matrix_at(norm->x_gradient, row, 0), matrix_at(task->gain_parts, thread, 0),
            matrix_at(norm->out, row, 0), matrix_at(norm->x, row, 0), norm->gain.data, norm->x.columns);
}

void cpu_layer_norm_backward(struct device *device, const struct layer_norm *norm)
{
    struct cpu *cpu = cpu_of(device);
    size_t width = norm->x.columns;
    struct norm_task task = {
        cpu->kernels->rows, *norm,
        matrix_over(cpu_workspace(cpu, WORKSPACE_KERNEL, cpu->threads * width), cpu->threads, width)};
    task.norm.gain = cpu_as_floats(cpu, WORKSPACE_FIRST, norm->gain);
    clear_unless_added_to(task.gain_parts, (struct range){0, cpu->threads});
    thread_pool_run(cpu->thread_pool, norm->x.rows * width, ELEMENT_GRAIN, run_layer_norm_backward, &task);
    cpu_sum_rows(device, norm->gain_gradient, task.gain_parts);
}
