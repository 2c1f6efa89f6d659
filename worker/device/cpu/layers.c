/* Products, and kernels that go through a matrix row by row. */
#include "worker/device/cpu/blas.h"
#include "worker/device/cpu/internal.h"

#include <string.h>

enum { WIDENED_FLOATS = 1 << 20 }; /* of a 16-bit factor at a time */

struct matrix_task {
    const struct cpu *cpu;
    troupe_matrix out, a, b;
    bool relu;
    void (*on_row)(float *out, const float *in, size_t count);
};

static void run_convert(void *context, size_t thread, size_t threads)
{
    const struct matrix_task *task = context;
    const struct kernel_set *kernels = task->cpu->kernels;
    bool is_flat = task->out.rows == 1;
    struct range rows = is_flat ? (struct range){0, 1} : range_split(task->out.rows, thread, threads);
    struct range columns = split_cache_lines(task->out.columns, is_flat ? thread : 0, is_flat ? threads : 1);
    for (size_t row = rows.first; row < rows.first + rows.count; row++) {
        void *to = matrix_address(task->out, row, columns.first),
             *from = matrix_address(task->a, row, columns.first);
        if (task->out.type != TROUPE_FLOAT32)
            kernels->narrow(to, from, columns.count, task->out.type);
        else if (task->a.type != TROUPE_FLOAT32)
            kernels->widen(to, from, columns.count, task->a.type);
        else if (task->out.flags & TROUPE_ACCUMULATE)
            kernels->add(to, from, columns.count);
        else
            memmove(to, from, columns.count * sizeof(float));
    }
}

void cpu_convert(struct device *device, troupe_matrix to, troupe_matrix from)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_run(cpu->thread_pool, to.rows * to.columns, ELEMENT_GRAIN, run_convert,
                    &(struct matrix_task){cpu, to, .a = from});
}

troupe_matrix cpu_as_floats(struct cpu *cpu, enum workspace_use use, troupe_matrix matrix)
{
    if (matrix.type == TROUPE_FLOAT32)
        return matrix;
    if (matrix_is_transposed(matrix))
        return troupe_transposed(cpu_as_floats(cpu, use, troupe_transposed(matrix)));

    troupe_matrix copy =
        matrix_over(cpu_workspace(cpu, use, matrix.rows * matrix.columns), matrix.rows, matrix.columns);
    cpu_convert(&cpu->device, copy, matrix);
    return copy;
}

void cpu_multiply(const struct cpu *cpu, size_t thread, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    if (cpu->kernels->thin_matmul && size_min(size_min(c.rows, c.columns), a.columns) <= THIN_MOST)
        cpu->kernels->thin_matmul(c, a, b, cpu->scratch + thread * THIN_SCRATCH_FLOATS);
    else
        blas_matmul(c, a, b);
}

static void run_matmul(void *context, size_t thread, size_t threads)
{
    const struct matrix_task *task = context;
    bool by_rows = task->out.rows > task->out.columns;
    struct range part = split_cache_lines(by_rows ? task->out.rows : task->out.columns, thread, threads);
    if (part.count > 0 && by_rows)
        cpu_multiply(task->cpu, thread, matrix_rows(task->out, part), matrix_rows(task->a, part), task->b);
    else if (part.count > 0)
        cpu_multiply(task->cpu, thread, matrix_columns(task->out, part), task->a,
                     matrix_columns(task->b, part));
}

static void multiply_in_parallel(struct cpu *cpu, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    struct matrix_task task = {cpu, c, a, .b = cpu_as_floats(cpu, WORKSPACE_SECOND, b)};
    thread_pool_run(cpu->thread_pool, c.rows * c.columns * a.columns, PRODUCT_GRAIN, run_matmul, &task);
}

/* A 16-bit b is widened some of its stored rows at a time. */
void cpu_matmul(struct device *device, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    struct cpu *cpu = cpu_of(device);
    a = cpu_as_floats(cpu, WORKSPACE_FIRST, a);
    size_t rows = matrix_is_transposed(b) ? b.columns : b.rows;
    size_t step = b.type == TROUPE_FLOAT32 ? rows : round_up(divide_up(WIDENED_FLOATS, b.stride), CACHE_LINE);
    for (size_t first = 0; first < rows; first += step) {
        struct range part = {first, size_min(step, rows - first)};
        if (matrix_is_transposed(b)) {
            multiply_in_parallel(cpu, matrix_columns(c, part), a, matrix_columns(b, part));
        } else {
            multiply_in_parallel(cpu, c, matrix_columns(a, part), matrix_rows(b, part));
            c.flags |= TROUPE_ACCUMULATE;
        }
    }
}

static void run_add_bias(void *context, size_t thread, size_t threads)
{
    const struct matrix_task *task = context;
    struct range rows = range_split(task->out.rows, thread, threads);
    for (size_t row = rows.first; row < rows.first + rows.count; row++)
        task->cpu->kernels->add_bias(matrix_at(task->out, row, 0), task->a.data, task->out.columns,
                                     task->relu);
}

void cpu_add_bias(struct device *device, troupe_matrix x, troupe_matrix bias, bool relu)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_run(cpu->thread_pool, x.rows * x.columns, ELEMENT_GRAIN, run_add_bias,
                    &(struct matrix_task){cpu, x, cpu_as_floats(cpu, WORKSPACE_FIRST, bias), .relu = relu});
}

static void run_rows(void *context, size_t thread, size_t threads)
{
    const struct matrix_task *task = context;
    struct range rows = range_split(task->out.rows, thread, threads);
    for (size_t row = rows.first; row < rows.first + rows.count; row++)
        task->on_row(matrix_at(task->out, row, 0), matrix_at(task->a, row, 0), task->out.columns);
}

static void map_rows(struct cpu *cpu, void (*on_row)(float *, const float *, size_t), troupe_matrix out,
                     troupe_matrix in)
{
    thread_pool_run(cpu->thread_pool, out.rows * out.columns, ELEMENT_GRAIN, run_rows,
                    &(struct matrix_task){cpu, out, in, .on_row = on_row});
}

void cpu_relu_backward(struct device *device, troupe_matrix gradient, troupe_matrix output)
{
    map_rows(cpu_of(device), cpu_of(device)->kernels->relu_backward, gradient, output);
}

static void run_sum_rows(void *context, size_t thread, size_t threads)
{
    const struct matrix_task *task = context;
    struct range columns = split_cache_lines(task->out.columns, thread, threads);
    float *sum = matrix_at(task->out, 0, columns.first);
    if (!(task->out.flags & TROUPE_ACCUMULATE))
        memset(sum, 0, columns.count * sizeof *sum);
    for (size_t row = 0; row < task->a.rows; row++)
        task->cpu->kernels->add(sum, matrix_at(task->a, row, columns.first), columns.count);
}

void cpu_sum_rows(struct device *device, troupe_matrix sum, troupe_matrix x)
{
    struct cpu *cpu = cpu_of(device);
    thread_pool_run(cpu->thread_pool, x.rows * x.columns, ELEMENT_GRAIN, run_sum_rows,
                    &(struct matrix_task){cpu, sum, .a = x});
}

void cpu_gelu(struct device *device, troupe_matrix out, troupe_matrix x)
{
    map_rows(cpu_of(device), cpu_of(device)->kernels->rows->gelu, out, x);
}

void cpu_gelu_backward(struct device *device, troupe_matrix gradient, troupe_matrix x)
{
    map_rows(cpu_of(device), cpu_of(device)->kernels->rows->gelu_backward, gradient, x);
}
