/* What the agent's files share. A tenant is one worker's stay here: it waits for its working directory, runs,
 * waits until that has been returned, and is forgotten once the scheduler has acknowledged its exit. */
#pragma once

#include "worker/node/child.h"
#include "worker/node/output_pipe.h"

struct tenant {
    struct tenant *next;
    struct agent *agent;
    SpawnOrder *order;
    enum { TENANT_ARRIVING, TENANT_RUNNING, TENANT_DEPARTING, TENANT_GONE } state;
    struct working_dir *dir; /* while it is one of its users */
    bool has_ended;          /* as the scheduler has been told */
    bool is_closing_dir;

    struct child *child;
    struct output_pipe outputs[2]; /* as the child's */
    uint64_t exit_number;
};

struct agent {
    const struct agent_settings *settings;
    struct loop *loop;
    struct reliable_stream *line; /* NULL once we are closing down */
    struct tenant *tenants;
    struct dir_settings dir_settings; /* without a work folder if the scheduler is private */
    struct working_dir *dirs;
};

void tenant_arrive(struct agent *agent, const SpawnOrder *order);
void tenant_stop(struct tenant *tenant, int signal, int64_t grace_ms);
struct tenant *tenant_find(const struct agent *agent, const ActorId *id);

/* Takes note of the processes that have ended, and reaps the keepers that have exited. */
void tenants_bury(struct agent *agent);

/* Takes each as far as it can go now. Call it whenever the line may have more room, or a wait may be over. */
void tenants_advance(struct agent *agent);

void tenants_forget(struct agent *agent, uint64_t acknowledged);

/* Removes the working directories that have been idle for that long. */
void tenants_sweep(struct agent *agent, int64_t idle_ms);

/* Their processes are gone. */
void tenants_free(struct agent *agent);
