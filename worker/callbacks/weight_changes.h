/* What hooks have asked to be done to the weights. A hook fires inside an attempt, where nothing that the
 * engine moves may change. So each worker keeps a list, and makes those changes after a vote, as it does an
 * update. Training thread only. */
#pragma once

#include "worker/elastic/engine.h"

struct weight_change {
    uint64_t call;    /* of the hook that asked */
    char origin[256]; /* as "troupe_write_parameter of callback x, hook y" */
    size_t index;     /* of the tensor that is written, or of the array that is swapped */
    size_t count;
    float *values; /* NULL for a swap */
    bool is_in_validation;
    struct range own_arrays; /* the callback's tensor states */
};

/* A zeroed one is empty. */
struct weight_changes {
    struct weight_change *items; /* in the order of their calls */
    size_t count;
};

/* It copies the change's values. */
enum status weight_changes_add(struct weight_changes *changes, const struct weight_change *change,
                               struct error *err);

/* The values that were last written to a tensor, or NULL. */
const float *weight_changes_find(const struct weight_changes *changes, size_t tensor);

/* Whether a call after that one has asked for a swap. */
bool weight_changes_have_swap(const struct weight_changes *changes, uint64_t after);

/* Whether a call up to that one has asked for any. Workers that have all made that call agree on it. */
static inline bool weight_changes_are_due(const struct weight_changes *changes, uint64_t call)
{
    return changes->count > 0 && changes->items[0].call <= call;
}

/* The vote that all have the same changes due, and then those changes, which `run` notes. It may return all
 * that elastic_vote may. After STATUS_OK the parameters must be gathered. */
enum status weight_changes_apply(struct weight_changes *changes, uint64_t call, struct elastic *engine,
                                 RunState *run, struct error *err);

/* Drops those of the calls after that one. */
void weight_changes_keep(struct weight_changes *changes, uint64_t until);
void weight_changes_free(struct weight_changes *changes);

/* For a worker that takes another's state. The first adds one file, unless there are none. */
enum status weight_changes_save(const struct weight_changes *changes, struct state_files *files,
                                struct error *err);
enum status weight_changes_load(struct weight_changes *changes, struct mapping saved, struct error *err);
