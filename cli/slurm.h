/* What Slurm tells a `troupe run` that it has started, and the one thing that we ask of it. */
#pragma once

#include "cli/command.h"

#include <stdbool.h>

/* The strings last as long as the process. */
struct slurm {
    const char *job; /* its id; NULL if Slurm has no say in this run */
    const char *cluster, *step, *node;
    const char *launch_host; /* srun's address, as this node sees it */
    int64_t restarts;        /* how often the job has been requeued */
    int64_t task, tasks;     /* one on each node; 0 of 1 without srun */
    int64_t cpus;            /* that the job has on this node */
    bool is_step;            /* srun started us, so we get the job's warning signal */
    uint64_t arguments;      /* a digest, which tells this line of a batch script from the others */
};

enum status slurm_detect(const struct arguments *arguments, struct slurm *out, struct error *err);

/* Has Slurm queue the job again, and says on stderr why, and how that went. */
void slurm_requeue(const struct slurm *slurm, const char *why);
