#include "worker/device/cpu/loss.h"

#include "worker/device/cpu/matrix.h"

#include <math.h>

void cpu_cross_entropy(struct device *device, const struct loss *loss)
{
    (void)device;
    size_t classes = loss->outputs.columns;
    for (size_t row = 0; row < loss->outputs.rows; row++) {
        const float *logits = matrix_at(loss->outputs, row, 0);
        float *gradient = matrix_at(loss->gradient, row, 0); /* which may be the logits */
        size_t label = (size_t)((const int32_t *)loss->targets.data)[row];

        size_t best = 0;
        for (size_t i = 1; i < classes; i++)
            best = logits[i] > logits[best] ? i : best;
        float peak = logits[best], margin = peak - logits[label];

        double total = 0;
        for (size_t i = 0; i < classes; i++)
            total += gradient[i] = expf(logits[i] - peak);
        for (size_t i = 0; i < classes; i++)
            gradient[i] = (float)(gradient[i] / total - (i == label)) * loss->sample_weight;

        loss->score->loss += log(total) + margin;
        loss->score->correct += best == label;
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
