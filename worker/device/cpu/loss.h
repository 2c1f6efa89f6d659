/* The CPU's loss kernels. */
#pragma once

#include "worker/device/device.h"

void cpu_cross_entropy(struct device *device, const struct loss *loss);
void cpu_squared_error(struct device *device, const struct loss *loss);
