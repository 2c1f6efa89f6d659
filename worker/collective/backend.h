/* What a back end provides, and what back ends share. `link` is its own state. */
#pragma once

#include "worker/collective/collective.h"

struct backend {
    const char *name;

    /* Its operations mostly wait, so queued ones get a thread and overlap with computing. Otherwise
     * they run when they are waited for. */
    bool overlaps;

    enum status (*listen)(const struct membership *membership, void **link, struct text *address,
                          struct error *err);
    enum status (*connect)(void *link, const struct address *addresses, struct error *err);

    /* Blocks. Never called again after a failure, nor on two threads at once, nor for a group of one. */
    enum status (*run)(void *link, const struct operation *operation, struct error *err);

    /* Set if the back end works on the device, where `run` only queues, and checks no signature.
     * Has later kernels wait for the
     * operation that was that many from the first. */
    void (*await)(void *link, uint64_t ticket);

    /* NULL if the device's own memory is as good. */
    enum status (*allocate)(void *link, size_t bytes, bool common, void **out, struct error *err);

    void (*abort)(void *link);  /* any thread */
    void (*retire)(void *link); /* follows an abort, on the training thread; may be NULL */
    void (*close)(void *link);
};

extern const struct backend shm_backend, gloo_backend;
