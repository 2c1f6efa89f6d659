/* All that can be known about a job before any worker starts. `check` and `run` share it. */
#pragma once

#include "cli/command.h"
#include "rpc/proto/job.pb-c.h"
#include "worker/train/plan.h"

struct preflight {
    JobSpec *job;
    size_t parameters, train_samples, val_samples;
    int64_t steps_per_epoch, total_steps;
    struct memory_use memory; /* of the worker that needs most */
    bool shares_parameters;
};

/* Reads the job file that `arguments` names, and prints its faults to stderr. On success the caller
 * calls message_free on `out->job`. */
enum status preflight_check(const struct arguments *arguments, struct preflight *out, struct error *err);

size_t memory_total(struct memory_use use);
