/* The limits of this process's control group and of those above it, as a container or a batch system sets
 * them. Both versions of cgroups are read, where they are usually mounted. */
#pragma once

/* Each is INFINITY where there is no limit. */
double cgroup_cores(void);
double cgroup_memory(double machine_swap); /* in bytes, with the swap that it may use */
