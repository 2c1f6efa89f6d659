/* Temporary floats for the CPU's kernels, which grow to the largest request and are then reused. */
#include "worker/device/cpu/internal.h"

float *cpu_workspace(struct cpu *cpu, enum workspace_use use, size_t count)
{
    struct workspace *workspace = &cpu->workspaces[use];
    if (count > workspace->count)
        *workspace =
            (struct workspace){memory_resize(workspace->floats, (count + CACHE_LINE) * sizeof(float)), count};
    return workspace->floats +
           (CACHE_LINE - (uintptr_t)workspace->floats / sizeof(float) % CACHE_LINE) % CACHE_LINE;
}
