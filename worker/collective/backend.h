/* The interface of a back end on the host. `state` is the back end's own, and `listen` creates it. */
#pragma once

#include "worker/collective/collective.h"

/* The length of a collective's whole buffer. */
static inline size_t operation_items(const struct operation *operation, size_t world_size)
{
    bool has_parts = operation->kind == OPERATION_REDUCE_SCATTER || operation->kind == OPERATION_ALL_GATHER;
    return operation->count * (has_parts ? world_size : 1);
}

struct backend {
    const char *name;

    /* Set if its operations mostly wait, so that queued ones get a thread and overlap with computing.
     * Otherwise they run when they are waited for. */
    bool overlaps;

    enum status (*listen)(const struct group_config *config, void **state, struct text *address,
                          struct error *err);
    enum status (*connect)(void *state, struct address *addresses, struct error *err);

    /* Blocks. Never called again after a failure, nor on two threads at once, nor for a group of one. */
    enum status (*run)(void *state, const struct operation *operation, struct error *err);

    /* NULL if the device's own memory is as good. */
    enum status (*allocate)(void *state, size_t bytes, bool common, void **out, struct error *err);

    /* NULL if they always are. */
    bool (*sums_in_rank_order)(const void *state);

    /* Gives back the pages of such memory. May be NULL. */
    void (*release)(void *state, void *memory);

    /* From any thread, once it has connected: STATUS_BROKEN if a peer is known to be lost. May be NULL. */
    enum status (*check_peers)(void *state, struct error *err);

    void (*abort)(void *state); /* any thread */
    void (*close)(void *state);
};

extern const struct backend shm_backend, gloo_backend;

/* What `gloo` is for a group on several nodes, of which some have several ranks. */
extern const struct backend hierarchy_backend;
bool hierarchy_fits(const struct group_config *config);
