/* What the agent's files share. A tenant is one worker's stay here: it waits for its files, runs, sends back
 * what it left, and is forgotten once the scheduler has acknowledged its exit. */
#pragma once

#include "rpc/client/client.h"
#include "rpc/transport/line.h"
#include "worker/node/child.h"
#include "worker/node/lodging.h"

struct tenant {
    struct tenant *next;
    struct agent *agent;
    SpawnOrder *order;
    enum { TENANT_ARRIVING, TENANT_RUNNING, TENANT_DEPARTING, TENANT_GONE } state;
    struct lodging *lodging;

    struct child *child;
    struct spout {
        struct tenant *tenant;
        struct watch *watch; /* NULL while it is not being read */
        bool has_ended, has_dropped;
    } spouts[2]; /* as the child's outputs */

    struct chunk_reader harvest;
    struct text fault;
    int exit_code;
    uint64_t exit_number;
};

struct agent {
    const struct agent_settings *settings;
    struct client client;
    struct line *line; /* NULL once we are closing down */
    struct tenant *tenants;
    struct lodging *lodgings;
    char *cache;

    struct stream *fetch; /* one at a time, so that ranks share it */
    ActorId fetched_for;
    struct error fetch_failure;
    struct timer chores;
};

void tenant_arrive(struct agent *agent, const SpawnOrder *order);
void tenant_stop(struct tenant *tenant, int64_t grace_ms);
struct tenant *tenant_find(const struct agent *agent, const ActorId *id);

/* Reaps the keepers that have exited. */
void tenants_bury(struct agent *agent);

/* Takes each as far as it can go now. Call it whenever the line may have more room, or a wait may be over. */
void tenants_advance(void *context); /* the agent */

void tenants_forget(struct agent *agent, uint64_t acknowledged);

/* Removes the lodgings that have been idle for that long, and old uploads. */
void tenants_sweep(struct agent *agent, int64_t idle_ms);

/* Their processes are gone. */
void tenants_free(struct agent *agent);
