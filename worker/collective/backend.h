/* What a back end provides, and what back ends share. `link` is its own state. */
#pragma once

#include "worker/collective/collective.h"
#include "worker/device/cpu/kernels.h"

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

/* What the ranks must agree on. It has no padding. */
struct signature {
    uint64_t count, occasion;
    int16_t kind, type;
    int32_t root;
    char purpose[168];
};

void signature_make(struct signature *signature, const struct operation *operation);

/* Names both ranks and what each asked for, if they differ. */
enum status signature_check(const struct signature *ours, int rank, const struct signature *theirs, int peer,
                            struct error *err);
enum status p2p_op_check(const struct p2p_op *receive, int rank, size_t bytes_sent, struct error *err);

/* out = the sum of the sources, in their order. `out` may be one of them. Halves are rounded once, at the
 * end. */
void items_sum(const struct kernel_set *kernels, const struct operation *operation, void *out,
               const void *const *sources, size_t source_count, size_t count);
