/* The engine's own state, and its way from one generation to the next. Clients use engine.h. */
#pragma once

#include "worker/checkpoint/writer.h"
#include "worker/elastic/engine.h"
#include "worker/elastic/interim.h"

struct elastic {
    struct elastic_settings settings;
    const struct elastic_client *client;
    struct rendezvous rendezvous;
    struct interim interim;
    struct replicas replicas;
    struct writer writer;

    struct votes votes;
    struct stop_votes stops; /* as the latest tally had them */
    bool defers_stop;
    atomic_bool is_done; /* the client only waits for the others to finish */

    /* The vote under way is the client's, if `ballot` is set, or else one that ends a recovery. */
    const struct ballot *ballot;
    bool has_passed; /* the client's, by another's tally */

    struct recovery_plan plan;
    bool is_recovering; /* the plan is yet to be carried out */
    bool is_joining;    /* the client is in elastic_join, and so can take any state */
};

/* With STATUS_BROKEN, it first forms a new generation; `err` then says why the present one ends. It carries
 * out as much of the recovery plan as this worker can where it stands, and starts over after any further
 * failure. So it never returns STATUS_BROKEN. */
enum status regroup_advance(struct elastic *engine, enum status status, struct error *err);

/* Tells the scheduler how the generation ended, unless that has been done. */
void regroup_end_generation(struct elastic *engine, enum status status, const struct error *err);
