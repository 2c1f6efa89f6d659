/* What the files of the built-in training loop share. Training thread only. */
#pragma once

#include "worker/callbacks/callbacks.h"
#include "worker/loop/compute.h"

struct fit_loop {
    struct workload workload;
    struct training_view view; /* of the workload, with the engine and the run state */
    struct sharding sharding;
    Fingerprint *fingerprint;
    struct callbacks callbacks;
    struct compute compute;
    struct profile profile;

    bool is_joining; /* it is outside the loop, so the run state can be replaced */
};
