/* The CPU as a device. Its work is done by the time each call returns. */
#pragma once

#include "worker/device/device.h"

extern const struct device_ops cpu_device;

/* Appends a line for `troupe doctor`. */
enum status cpu_describe(struct text *out, struct error *err);
