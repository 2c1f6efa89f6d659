/* A private cluster for one job: a scheduler and a node agent, as children of this process. If we die,
 * they get SIGTERM. */
#pragma once

#include "base/error.h"
#include "rpc/transport/contact.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define LOCAL_RUNS "runs"

/* A zeroed one has not started. */
struct local_cluster {
    const char *host, *file; /* if set, other nodes may join at that address, with that cluster file */
    struct contact contact;
    pid_t scheduler, node; /* 0 once reaped */
    struct error failure;  /* how the first of them ended badly; empty if none did */
};

/* `*ready` is a descriptor that reaches its end once the scheduler listens, or has died. */
enum status local_start_scheduler(struct local_cluster *cluster, const char *results, int *ready,
                                  struct error *err);

struct local_node {
    const char *name;
    int64_t cpus;
    bool has_gpus;
};
enum status local_start_node(struct local_cluster *cluster, struct local_node node, struct error *err);

/* Is that node's agent, until the run is over. */
enum status local_serve_node(const struct contact *contact, struct local_node node, struct error *err);

/* After SIGCHLD. Returns whether either has exited. */
bool local_reap(struct local_cluster *cluster);

/* Sends the signal to both processes. */
void local_signal(const struct local_cluster *cluster, int number);

/* Asks both to exit, waits up to `timeout_ms`, then kills every descendant that is left.
 * `signals` is from signals_catch. */
void local_stop(struct local_cluster *cluster, int signals, int64_t timeout_ms);

/* The label that this machine has as a node, for the CPU kernels that it computes with. The caller frees it.
 */
char *local_kernels_label(void);

/* Claims runs/NAME-N by creating it. The caller frees *out. */
enum status local_claim_folder(const char *name, char **out, struct error *err);
