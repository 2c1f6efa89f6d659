/* A training loop that is not troupe's, as a client of the elastic engine. With STATE_IN_BLOCKS it keeps its
 * parameters in its own memory, and its optimizer needs whole tensors, as Muon does. That optimizer's state
 * appears only once a tensor has had a gradient, and has a scalar on the host. */
#pragma once

#include "worker/elastic/engine.h"

enum { OWN_STEPS = 8, OWN_CHECKPOINT_EVERY = 3, OWN_PARAMETERS = 1637 };

struct own_settings {
    enum state_kind kind;
    int zero_stage;
    size_t mirrors;
    bool is_exact;

    /* For a program, which may resume, and does not join again or wait to be stopped. `finish` stands for
     * elastic_finish. */
    const JobSpec *job;
    enum status (*finish)(struct elastic *engine, enum status status, struct error *err);
};

/* Whatever happens on the way, these bytes must come out the same. */
struct own_result {
    float parameters[OWN_PARAMETERS];
    double losses[OWN_STEPS], scores[OWN_STEPS];
};

struct own_outcome {
    struct own_result result;
    size_t rank, blocks; /* at the end: its rank, and the tensors that it has optimizer state for */
};

/* Trains as one worker of a job, and returns when its actor is stopped. *out is set if it got to the end. */
enum status own_loop_train(const struct own_settings *settings, struct actor *actor, struct own_outcome *out);

/* The same training in one process, without the engine. */
void own_loop_train_alone(enum state_kind kind, struct own_result *out);
