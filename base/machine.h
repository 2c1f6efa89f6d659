/* What this process may use, within its cgroup's limits, and has used. */
#pragma once

#include <stddef.h>

int machine_cores(void);

size_t machine_memory(void); /* RAM and swap together */
size_t machine_ram(void);

/* The peak resident memory of this process, shared pages included. */
size_t machine_peak_resident(void);
