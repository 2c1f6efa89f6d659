/* A trained model and its data, as `evaluate` and `predict` open them. */
#pragma once

#include "cli/command.h"
#include "worker/model/inference.h"

struct trained {
    JobSpec *job;
    struct workload workload;
    const struct dataset
        *data; /* that of --input, or else data.val or data.train. NULL for a continuation. */
    struct inference inference;
};

/* Prints the job's faults. The caller calls trained_close, even after a failure. */
enum status trained_open(const struct arguments *arguments, struct trained *out, struct error *err);
void trained_close(struct trained *trained);

/* generate.c */
enum status trained_continue(struct trained *trained, const struct arguments *arguments, struct error *err);
size_t index_of_highest(const float *values, size_t count);
