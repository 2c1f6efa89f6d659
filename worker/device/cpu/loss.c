#include "worker/device/cpu/internal.h"

#include <math.h>

struct loss_task {
    const struct cpu *cpu;
    const struct loss *loss;
    float *losses, *hits; /* by row, so that they are summed in one order */
};

static void run_cross_entropy(void *context, size_t thread, size_t threads)
{
    const struct loss_task *task = context;
    const struct loss *loss = task->loss;
    const struct row_kernels *kernels = task->cpu->kernels->rows;
    size_t classes = loss->outputs.columns;
    struct range rows = range_split(loss->outputs.rows, thread, threads);
    for (size_t row = rows.first; row < rows.first + rows.count; row++) {
        const float *logits = matrix_at(loss->outputs, row, 0);
        float *gradient = matrix_at(loss->gradient, row, 0); /* which may be the logits */
        size_t label = (size_t)((const int32_t *)loss->targets.data)[row];

        /* A tie goes to the first class, as in torch.argmax. */
        float chosen = logits[label], before = kernels->maximum(logits, label),
              margin = fmaxf(before, kernels->maximum(logits + label, classes - label)) - chosen;
        task->hits[row] = (float)(margin == 0 && before < chosen);
        task->losses[row] =
            logf(kernels->softmax(gradient, logits, classes, 1, loss->sample_weight)) + margin;
        gradient[label] -= loss->sample_weight;
    }
}

void cpu_cross_entropy(struct device *device, const struct loss *loss)
{
    struct cpu *cpu = cpu_of(device);
    size_t rows = loss->outputs.rows;
    float *results = cpu_workspace(cpu, WORKSPACE_KERNEL, 2 * rows);
    thread_pool_run(cpu->thread_pool, rows * loss->outputs.columns, ELEMENT_GRAIN, run_cross_entropy,
                    &(struct loss_task){cpu, loss, results, results + rows});
    for (size_t row = 0; row < rows; row++) {
        loss->score->loss += results[row];
        loss->score->correct += results[rows + row];
    }
}

void cpu_squared_error(struct device *device, const struct loss *loss)
{
    (void)device;
    size_t width = loss->outputs.columns;
    float slope = 2 * loss->sample_weight / (float)width;
    for (size_t row = 0; row < loss->outputs.rows; row++) {
        const float *outputs = matrix_at(loss->outputs, row, 0), *targets = matrix_at(loss->targets, row, 0);
        float *gradient = matrix_at(loss->gradient, row, 0);

        double total = 0;
        for (size_t i = 0; i < width; i++) {
            float error = outputs[i] - targets[i];
            total += (double)error * error;
            gradient[i] = slope * error;
        }
        loss->score->loss += total / (double)width;
    }
}
