/* What the files of worker/program share. */
#pragma once

#include "worker/elastic/run_state.h"
#include "worker/program/program.h"

struct program {
    struct actor_settings actor_settings;
    struct actor *actor;
    JobSpec *job;
    int gpu;

    /* From program_join on. */
    struct program_state state;
    struct device *device;
    struct sharding sharding;
    struct elastic_client client;
    struct elastic *engine;
    struct profile profile;

    /* Its `ticks` count the votes that have passed, and so number the boundaries. */
    RunState *run;
    uint64_t checked_generation; /* in which the latest checkpoint was last seen to be whole */

    /* The first failure in the attempt under way. */
    enum status attempt;
    struct error attempt_error;

    bool is_warned; /* by SIGUSR1, which no vote has carried yet */
};

/* client.c: how the engine reaches the state. */
struct elastic_client program_client(struct program *program);
