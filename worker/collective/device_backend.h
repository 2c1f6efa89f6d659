/* The interface of a back end that works on the GPU, which is NCCL. It carries only device memory, beside a
 * back end on the host. Its operations are queued, and it compares no signatures. `state` is its own, and
 * `listen` creates it. Training thread only, except where it says otherwise. */
#pragma once

#include "worker/collective/collective.h"

struct device_backend {
    const char *name;

    /* Never for a group of one. */
    enum status (*listen)(const struct group_config *config, void **state, struct text *address,
                          struct error *err);
    enum status (*connect)(void *state, const struct address *addresses, struct error *err);

    /* Queues operations as one, behind the kernels that have been queued so far. */
    enum status (*enqueue)(void *state, const struct operation *operations, size_t count, uint64_t *ticket,
                           struct error *err);

    /* Makes later kernels wait for those operations. */
    void (*await)(void *state, uint64_t ticket);

    /* Waits on the host for all operations. It succeeds only if this rank has done its part in each. */
    enum status (*drain)(void *state, struct error *err);

    /* From any thread, and neither blocks. An abort ends the operations even while the training thread is
     * blocked in the GPU's driver. */
    bool (*is_running)(const void *state);
    void (*abort)(void *state);

    /* Aborts, and returns once nothing runs. It may be called again. */
    void (*retire)(void *state);
    void (*close)(void *state);
};
