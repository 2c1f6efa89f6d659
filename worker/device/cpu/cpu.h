/* The CPU as a device. Its work is done by the time each call returns. */
#pragma once

#include "worker/device/device.h"

extern const struct device_ops cpu_device;

/* Appends the name of what decides the bits of its results: our kernel set, and BLIS's. */
void cpu_name_kernels(struct text *out);

/* Appends a line for `troupe doctor`. */
enum status cpu_describe(struct text *out, struct error *err);
