/* The CPU's loss kernels. */
#pragma once

#include "worker/device/device.h"

void cpu_cross_entropy(struct device *device, const struct loss *loss);
void cpu_squared_error(struct device *device, const struct loss *loss);

static inline float *matrix_row(troupe_matrix matrix, size_t row)
{
    return (float *)matrix.data + row * matrix.stride;
}
