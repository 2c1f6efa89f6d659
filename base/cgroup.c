#include "base/cgroup.h"

#include "base/memory.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* "max" and -1 stand for no limit. */
static double read_number(const char *group, const char *file, int field)
{
    char *path = string_format("%s/%s", group, file), words[2][32] = {"", ""};
    FILE *stream = fopen(path, "re");
    double number = stream && fscanf(stream, "%31s %31s", words[0], words[1]) > field &&
                            strspn(words[field], "0123456789") > 0
                        ? strtod(words[field], NULL)
                        : INFINITY;
    if (stream)
        fclose(stream);
    free(path);
    return number;
}

/* The folder of this process's cgroup for a controller: version 1's if there is one, and otherwise version
 * 2's. */
static char *find_group(const char *controller)
{
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char *folder = NULL, *wanted = string_format(",%s,", controller);
    for (char line[4096]; groups && fgets(line, sizeof line, groups);) {
        char *rest = line, *id = strsep(&rest, ":"), *names = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        char *list = string_format(",%s,", path ? names : "");
        bool is_own = strstr(list, wanted) != NULL;
        if (path && (is_own || (!folder && strcmp(id, "0") == 0))) {
            free(folder);
            folder = string_format("/sys/fs/cgroup%s%s%s", is_own ? "/" : "", is_own ? controller : "", path);
        }
        free(list);
    }
    if (groups)
        fclose(groups);
    free(wanted);
    return folder;
}

/* The lowest limit from our cgroup up to the root. A container may mount its own cgroup at the root, while
 * /proc gives the host's path for it. Walking up finds that one too. */
static double lowest_limit(const char *controller, double (*limit_of)(const char *group))
{
    char *group = find_group(controller);
    double lowest = INFINITY;
    for (; group && strlen(group) >= strlen("/sys/fs/cgroup"); *strrchr(group, '/') = '\0')
        lowest = fmin(lowest, limit_of(group));
    free(group);
    return lowest;
}

/* Files that are absent give NaN, which fmin ignores. */
static double cores_of(const char *group)
{
    return fmin(read_number(group, "cpu.max", 0) / read_number(group, "cpu.max", 1),
                read_number(group, "cpu.cfs_quota_us", 0) / read_number(group, "cpu.cfs_period_us", 0));
}

static double memory_of(const char *group)
{
    return fmin(read_number(group, "memory.max", 0), read_number(group, "memory.limit_in_bytes", 0));
}

static double swap_of(const char *group)
{
    return read_number(group, "memory.swap.max", 0);
}

static double memory_and_swap_of(const char *group)
{
    return read_number(group, "memory.memsw.limit_in_bytes", 0);
}

double cgroup_cores(void)
{
    return lowest_limit("cpu", cores_of);
}

double cgroup_memory(double machine_swap)
{
    return fmin(lowest_limit("memory", memory_of) + fmin(machine_swap, lowest_limit("memory", swap_of)),
                lowest_limit("memory", memory_and_swap_of));
}
