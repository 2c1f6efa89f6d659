/* Places where a test can have this process die or stall. They exist only in build/tests/bin/troupe, whose
 * tests/cluster/faults.c defines the function: elsewhere the symbol is absent, and no setting reaches them.
 */
#pragma once

#include <stdint.h>

void fault_point(const char *name, int64_t step) __attribute__((weak, visibility("hidden")));

/* Later points count as being in that step. */
#define FAULT_STEP(step) (fault_point ? fault_point("step", step) : (void)0)
#define FAULT_POINT(name) (fault_point ? fault_point(name, 0) : (void)0)
