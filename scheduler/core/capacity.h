/* Who has room for what. For each shape of worker that some job wants, the nodes are kept sorted by how many
 * more of them they could seat, so that finding room takes no search. */
#pragma once

#include "scheduler/core/core.h"

/* How many nodes have each number of seats. */
struct tally {
    int32_t counts[CORE_MOST_WORKERS + 1];
    int32_t nodes, most; /* that have any; on one node */
    int64_t seats;
};

struct shape {
    int64_t cpus;
    uint32_t gpus;
    char *labels;
    size_t users;

    struct tally free, whole;              /* now, and if nothing ran */
    uint32_t rings[CORE_MOST_WORKERS + 1]; /* by free seats: a node of the ring of those that have so many */
    struct standing {
        uint32_t previous, next;
        int32_t free, whole;
        bool has_labels;
    } * nodes;
};

/* The room that a shape would have if some workers were gone. */
struct prospect {
    const struct shape *shape;
    struct tally tally;
    struct vacancy {
        int64_t cpus;
        int32_t gpus, seats;
    } * nodes;
};

/* Keeps a job that does not fit from starving. Later jobs may pass it for as long as it would not fit without
 * them either; after that, none may take room that it could use. */
struct guard {
    struct core_job *job;
    uint64_t since;           /* workers placed later have passed it */
    struct prospect prospect; /* without those */
    bool is_preempting;       /* room is being made for it */
};

struct shape *shape_acquire(struct core *core, const struct demand *demand);
void shape_release(struct core *core, struct shape *shape);

/* The most workers of one gang that the tally could seat. */
int64_t tally_room(const struct tally *tally, enum strategy strategy);

void prospect_open(struct prospect *prospect, const struct core *core, const struct shape *shape);
void prospect_close(struct prospect *prospect);

/* With a `sign` of 1, counts the worker as gone. */
void prospect_count(struct prospect *prospect, const struct core *core, const struct core_worker *worker,
                    int sign);

/* When a node joins, and a new one has been filled in just past the last; and after any other change to one.
 */
void room_admit(struct core *core, uint32_t node);
void room_update(struct core *core, uint32_t node);

/* How many more workers the job could have now. */
int64_t room_for(const struct core_job *job);

/* Adds `count` workers, for which room_for has vouched. */
void room_claim(struct core *core, struct core_job *job, uint32_t count);

/* Adds one, on that node or in that seat of a group. */
struct core_worker *room_take(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
                              struct core_worker *seat);

/* Removes and frees it. */
void room_release(struct core *core, struct core_worker *worker);

uint64_t lowest_gpus(uint64_t free_gpus, uint32_t count);
