/* The interface that a back end implements. `state` is the back end's own, and `listen` creates it. */
#pragma once

#include "worker/collective/collective.h"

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

    /* Set if the back end works on the device, where `run` only queues, and checks no signature. Makes later
     * kernels wait for the operation with that ticket. Tickets count from 1. */
    void (*await)(void *state, uint64_t ticket);

    /* NULL if the device's own memory is as good. */
    enum status (*allocate)(void *state, size_t bytes, bool common, void **out, struct error *err);

    void (*abort)(void *state);  /* any thread */
    void (*retire)(void *state); /* follows an abort, on the training thread; may be NULL */
    void (*close)(void *state);
};

extern const struct backend shm_backend, gloo_backend;
