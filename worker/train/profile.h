/* Where the time of training steps goes, by the host's clock. */
#pragma once

#include "worker/actor/actor.h"

enum phase {
    PHASE_DATA,
    PHASE_FORWARD,
    PHASE_BACKWARD,
    PHASE_REDUCE, /* with the wait for the slowest worker */
    PHASE_VOTE,
    PHASE_UPDATE,
    PHASE_GATHER,
    PHASE_CALLBACKS, /* with reporting */
    PHASE_COUNT,
};

struct profile {
    int64_t last_mark, nanoseconds[PHASE_COUNT];
};

void profile_resume(struct profile *profile);

/* Charges the time since the last mark to `phase`. */
void profile_mark(struct profile *profile, enum phase phase);

void profile_publish(const struct profile *profile, size_t rank, int64_t steps, struct actor *actor);
