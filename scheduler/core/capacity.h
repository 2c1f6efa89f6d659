/* Free capacity, and placing workers in it. A shape is the resources and labels that one worker needs, with
 * the nodes that it must avoid. A slot is space on a node for one worker of a shape. For each shape that some
 * job wants, the nodes are kept sorted by their free slots, so that placing a worker takes no search. */
#pragma once

#include "scheduler/core/core.h"

/* How many nodes have each number of slots. */
struct slot_histogram {
    int32_t counts[CORE_MAX_WORKERS + 1];
    int32_t nodes; /* that have any */
    int32_t most;  /* on one node */
    int64_t slots; /* in all */
};

struct shape {
    struct resources each;
    char *labels;
    uint32_t *avoided;
    size_t avoided_count;
    size_t users;

    struct slot_histogram free, total;    /* now, and if nothing ran */
    uint32_t rings[CORE_MAX_WORKERS + 1]; /* nodes with equally many free slots form a circular list */
    struct node_slots {
        uint32_t previous, next;
        int32_t free, total;
        bool has_labels, is_avoided;
    } * nodes;
};

/* The capacity that a shape would have if some workers were gone. */
struct projection {
    const struct shape *shape;
    struct slot_histogram histogram;
    struct freed_resources {
        double cpus;
        int64_t memory;
        int16_t gpu_shares[CORE_MAX_GPUS];
        int32_t slots;
    } * nodes;
};

/* Keeps backfill from starving a job that does not fit. Later jobs may start before it for as long as it
 * would not fit even without them. After that, none may take capacity that it could use. Other owners' jobs
 * pass it only once it has waited long, so that a job of days leaves no room idle for days. */
struct reservation {
    struct core_job *job;
    uint64_t since;               /* workers with a higher serial are backfill */
    struct projection projection; /* without the backfill */
    int64_t exclusive_until;      /* when they may; 0 after that */
    bool is_preempting;           /* other jobs are being preempted for it */
};

/* The job's own, as its demand and its suspects now are. */
struct shape *shape_acquire(struct core *core, const struct core_job *job);
void shape_release(struct core *core, struct shape *shape);

/* The most workers of one gang that those slots could hold. */
int64_t histogram_capacity(const struct slot_histogram *histogram, enum strategy strategy);

/* Whether they could hold the least that the job needs. */
bool job_fits(const struct slot_histogram *histogram, const struct core_job *job);

void projection_open(struct projection *projection, const struct core *core, const struct shape *shape);
void projection_close(struct projection *projection);

/* With a `sign` of 1, counts the worker as gone. */
void projection_count(struct projection *projection, const struct core *core,
                      const struct core_worker *worker, int sign);

/* When a node joins. A new one has been filled in just past the last. */
void capacity_add_node(struct core *core, uint32_t node);

/* After any other change to a node. */
void capacity_update(struct core *core, uint32_t node);

/* How many more workers the job could have now. */
int64_t capacity_for(const struct core_job *job);

/* How many it could have if nothing else ran, on the nodes whose mark is 0, whether or not they are avoided.
 * This looks at every node. */
int64_t capacity_of_unmarked(const struct core *core, const struct core_job *job);

/* Adds `count` workers, which is at most capacity_for(job). */
void capacity_claim(struct core *core, struct core_job *job, uint32_t count);

/* Adds one, on that node or in that seat of a group. */
struct core_worker *capacity_take(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
                                  struct core_worker *seat);

/* It keeps its place, and whatever else it holds. */
void capacity_hold_cpus(struct core *core, struct core_worker *worker, bool holds);

/* Removes and frees it. */
void capacity_release(struct core *core, struct core_worker *worker);
void worker_free(struct core_worker *worker);

uint64_t lowest_gpus(uint64_t free_gpus, uint32_t count);

/* The lowest again, but faulty ones only if the rest are too few. */
uint64_t choose_gpus(const struct core_node *node, uint64_t free_gpus, uint32_t count);
