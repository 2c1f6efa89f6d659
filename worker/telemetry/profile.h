/* Which phase the training thread is in, and where the time of its steps has gone, by the host's clock. */
#pragma once

#include "worker/telemetry/trace.h"

#include <stdatomic.h>

enum phase {
    PHASE_BETWEEN,
    PHASE_DATA,
    PHASE_FORWARD,
    PHASE_BACKWARD,
    PHASE_REDUCE, /* with the wait for the slowest worker */
    PHASE_VOTE,
    PHASE_UPDATE,
    PHASE_GATHER,
    PHASE_CALLBACKS,
    PHASE_VALIDATION, /* this and the rest are no part of a step */
    PHASE_CHECKPOINT,
    PHASE_REGROUP,
    PHASE_COUNT,
};

struct phase_totals {
    _Atomic int64_t steps, nanoseconds[PHASE_COUNT];
};

/* A zeroed one is ready. Any thread may read the atomic fields. */
struct profile {
    _Atomic enum phase phase;
    _Atomic int64_t entered, step, passes;
    int64_t waits_before; /* this phase */
    struct phase_totals whole, recent;
    struct trace trace;
};

void profile_begin_step(struct profile *profile, int64_t step);
void profile_enter(struct profile *profile, enum phase phase);
const char *phase_name(enum phase phase);

/* A worker's share of the work changes with the group, so `recent` starts again. */
void profile_begin_generation(struct profile *profile);

/* The caller calls message_free. */
ProfileRecord *phase_totals_summarize(const struct phase_totals *totals);
WorkDone *profile_work_done(const struct profile *profile);

void profile_publish(const struct profile *profile, size_t rank, struct actor *actor);
