/* Runs a test of collectives. Each rank is a process, and this one stands in for the scheduler. */
#pragma once

#include "worker/collective/collective.h"

enum { MAX_RANKS = 70 };

extern const char *device_name; /* "cpu" unless main changes it */
extern int64_t group_timeout_ms;
extern const uint32_t *group_nodes; /* as in group_config */

/* cmocka's assertions would jump into the child's copy of the test runner. */
#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
__attribute__((noreturn)) void check_failed(const char *condition, const char *file, int line);

struct rank {
    int rank, world;
    struct shared *shared;
    struct device *device;
    struct collective *group;
    void *on_device; /* if set, `run` works there, on a copy */
    struct address addresses[MAX_RANKS];
    struct error err;
};

/* Runs `body` on each rank, once all listen. The test's state is the name of the back end. */
void on_ranks(void **state, int world, void (*body)(struct rank *self));

void join(struct rank *self);

/* Waits for all. Nobody closes while a peer may still be reading, as the scheduler sees to in a job. */
void leave(struct rank *self);

float fetch(struct rank *self, const float *on_device);
