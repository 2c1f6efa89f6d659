/* All that can be known about a job before any worker starts. `check`, `run` and `submit` share it. */
#pragma once

#include "cli/command.h"
#include "rpc/proto/job.pb-c.h"
#include "worker/model/workload.h"

/* Of a command, and of a job whose files only the nodes have, only `job` is set. */
struct preflight {
    JobSpec *job;
    size_t parameters, train_samples, val_samples;
    int64_t steps_per_epoch, total_steps;
    struct memory_use memory; /* of the worker that needs most */
    bool shares_parameters, spills_checkpoint;
    size_t regroup_memory; /* the peak as the job shrinks by one, without activations; or 0 */
    char table[4096];      /* how its columns make the inputs; empty if there is none */
};

/* Reads the job that `arguments` gives, and prints its faults to stderr. It is to run on `own_nodes` machines
 * like this one, which see its files. With none, this machine's devices do not matter, nor do absolute paths
 * that it lacks. On success the caller calls message_free on `out->job`. */
enum status preflight_check(const struct arguments *arguments, size_t own_nodes, struct preflight *out,
                            struct error *err);

/* For `troupe rerun`: appends what the flags set of a job's keys, and takes the other flags into the job. */
void preflight_list_settings(const struct arguments *arguments, struct strings *settings);
void preflight_take_flags(JobSpec *job, const struct arguments *arguments, struct diagnostics *diagnostics);

/* Its first step and its last, which frees `diagnostics`. */
JobSpec *preflight_read_job(const struct arguments *arguments, struct diagnostics *diagnostics);
enum status preflight_report(struct diagnostics *diagnostics, struct error *err);

size_t memory_total(struct memory_use use);
