/* What callbacks ask for. Each worker keeps its own wishes until all have seen everyone's. */
#pragma once

#include "worker/collective/collective.h"

enum { WISH_MOST_NAME_BYTES = 63 };

struct wish {
    enum wish_kind { WISH_METRIC = 1, WISH_STOP, WISH_CHECKPOINT, WISH_RATE } kind;
    uint32_t rank;
    uint64_t call; /* of the hook that made it; all workers number them alike */
    int64_t step;
    double value;
    char name[WISH_MOST_NAME_BYTES + 1]; /* a metric's */
};

/* A zeroed one is empty. */
struct wishes {
    struct wish *items; /* in the order of their calls */
    size_t count;
};

/* All workers call it together, and get the same. The nth metric of one call and name becomes one wish, with
 * the mean of the workers that have it. The caller calls wishes_free on *out. */
enum status wishes_gather(const struct wishes *ours, struct collective *group, size_t rank, size_t world_size,
                          const char *purpose, struct wishes *out, struct error *err);

/* Sets *rate if any wish does. Fails if one call set two. */
enum status wishes_find_rate(const struct wishes *all, const struct wish **rate, struct error *err);

/* Keeps those of the calls after `after`, up to `until`. */
void wishes_keep(struct wishes *wishes, uint64_t after, uint64_t until);

void wishes_free(struct wishes *wishes);
