/* Makes one cluster of the `troupe run` that srun starts on each node. Task 0 runs the scheduler and follows
 * the job, and every task runs a node agent. They meet in a private folder on the disk that they share:
 *
 *     N              task N has arrived, and has this address; task 0 touches its file to show that it lives
 *     gpus           the job uses GPUs
 *     cluster.yaml   the scheduler listens
 *
 * Task 0 removes the folder when the run is over, whether or not it has got as far as a scheduler. */
#pragma once

#include "cli/slurm.h"
#include "rpc/client/client.h"

/* A zeroed one is this machine alone. */
struct allocation {
    char *folder, *cluster_file;
    char *host;   /* task 0's address */
    size_t nodes; /* that have arrived */
};

/* For every task but the first. Returns once the run is over. `out` is --out, or NULL. */
enum status allocation_serve(const struct slurm *slurm, const char *out, struct error *err);

/* For task 0: waits for the others to arrive. Close it even after a failure. */
enum status allocation_open(const struct slurm *slurm, const char *out, struct allocation *allocation,
                            struct error *err);

/* Before the scheduler starts. */
enum status allocation_describe(const struct allocation *allocation, const JobSpec *job, struct error *err);

/* Waits for the nodes' agents, and checks that the job's workers fit on them. */
enum status allocation_await_nodes(struct allocation *allocation, struct client *client, const JobSpec *job,
                                   struct error *err);

bool allocation_has_lost_node(const struct allocation *allocation, struct client *client);

/* Tells the other tasks that the run is over. May be repeated. */
void allocation_close(struct allocation *allocation);
