#include "base/machine.h"

#include "base/cgroup.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

int machine_cores(void)
{
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : get_nprocs();
    return (int)fmin(cores, fmax(1, floor(cgroup_cores())));
}

size_t machine_memory(void)
{
    struct sysinfo info = {0};
    sysinfo(&info);
    double swap = (double)info.totalswap * info.mem_unit;
    return (size_t)fmin((double)info.totalram * info.mem_unit + swap, cgroup_memory(swap));
}

size_t machine_ram(void)
{
    struct sysinfo info = {0};
    sysinfo(&info);
    return (size_t)fmin((double)info.totalram * info.mem_unit, cgroup_memory(0));
}

/* Not getrusage, whose value survives exec and so includes the parent's. */
size_t machine_peak_resident(void)
{
    static const char label[] = "VmHWM:";
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return 0;

    size_t kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, label, strlen(label)) == 0)
            kibibytes = strtoull(line + strlen(label), NULL, 10);
    fclose(status);
    return kibibytes * 1024;
}
