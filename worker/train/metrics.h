/* What callbacks log, kept until the workers can average it. */
#pragma once

#include "worker/actor/actor.h"
#include "worker/collective/collective.h"

enum { METRIC_MOST_NAME_BYTES = 63 };

struct metric {
    uint64_t call; /* which hook call logged it; all workers number them alike */
    int64_t step;
    double value;
    char name[METRIC_MOST_NAME_BYTES + 1];
};

/* A zeroed one is empty. */
struct metrics {
    struct metric *items; /* in the order logged */
    size_t count;
};

/* All workers call it together. Empties `metrics`, and has rank 0 publish the means. */
enum status metrics_publish(struct metrics *metrics, struct collective *group, size_t rank, size_t world_size,
                            struct actor *actor, struct error *err);

void metrics_free(struct metrics *metrics);
