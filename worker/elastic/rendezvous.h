/* A worker's side of forming a generation. The scheduler calls `listen` on every member, and then `train`
 * with all their addresses. The reply to `train` says how the generation ended. Training thread only, except
 * where it says otherwise. */
#pragma once

#include "rpc/proto/generation.h"
#include "worker/actor/actor.h"
#include "worker/collective/process_group.h"
#include "worker/zero/partition.h"

#include <pthread.h>
#include <stdatomic.h>

struct rendezvous {
    struct actor *actor;
    struct device *device;
    int64_t timeout_ms;

    /* The latest generation. A group that this worker is not in has no collective. */
    RankAssignment *assignment;
    Members *members;
    struct partition partition;     /* among those who stay */
    struct process_group stayers;   /* who will train */
    struct process_group everyone;  /* with the leavers. If there are none, it has the stayers' collective. */
    struct process_group survivors; /* see rendezvous_split */
    bool owns_stayers;
    Breakage *breakage; /* NULL unless its groups could not connect */

    /* What this worker has been asked to do. Any thread may read these. */
    atomic_bool should_pause, should_stop;

    pthread_mutex_t lock;     /* over the rest, and over changes to the three collectives */
    uint64_t paused, aborted; /* the latest generations that are, as workers number them */
    uint64_t aborted_interim; /* apart, since the scheduler may have aborted a later one of its own */
    bool is_training;         /* the call to `train` has had no reply */
    int64_t aborted_at;       /* when this generation was, or 0 */
};

void rendezvous_open(struct rendezvous *rendezvous, struct actor *actor, struct device *device,
                     int64_t timeout_ms);
void rendezvous_close(struct rendezvous *rendezvous);

/* For `listen`. It takes the assignment, and adds this worker's addresses to the endpoint. */
enum status rendezvous_listen(struct rendezvous *rendezvous, RankAssignment *assignment, uint64_t generation,
                              const struct sharding *sharding, Endpoint *endpoint, struct error *err);

/* For `train`. It takes the members. */
void rendezvous_begin(struct rendezvous *rendezvous, Members *members);

enum status rendezvous_connect(struct rendezvous *rendezvous, struct error *err);

/* Everyone calls it together. Those for whom `is_included` holds, by rank, become the group `survivors`. */
enum status rendezvous_split(struct rendezvous *rendezvous, const bool *is_included, struct error *err);

/* The caller now owns the stayers' collective, and keeps it until the next rendezvous_listen at least. */
const struct process_group *rendezvous_take_stayers(struct rendezvous *rendezvous);

/* After a failure. Peers on shared memory learn of it at once, and others from the scheduler. */
void rendezvous_break(struct rendezvous *rendezvous);

/* Replies to `train`, unless that has been done. `result` may be NULL. */
void rendezvous_leave(struct rendezvous *rendezvous, enum status status, const struct text *result,
                      const struct error *err);

static inline bool rendezvous_is_interim(const struct rendezvous *rendezvous)
{
    return generation_is_interim(rendezvous->everyone.generation);
}

static inline bool rendezvous_is_leaver(const struct rendezvous *rendezvous)
{
    return rendezvous->everyone.rank >= rendezvous->stayers.world_size;
}

/* From any thread. `note` is a StopRequest, or NULL if the actor is stopping. */
void rendezvous_interrupt(struct rendezvous *rendezvous, const void *note, size_t size);

/* From any thread: aborts the groups of that generation, or of any before it. */
void rendezvous_abort(struct rendezvous *rendezvous, uint64_t generation);

/* From any thread, for the watchdog. It also aborts a group whose GPU waits for a peer that is lost. */
struct rendezvous_activity {
    bool is_training, is_waiting; /* for peers, in a collective */
    int64_t aborted_at;
};
struct rendezvous_activity rendezvous_observe(struct rendezvous *rendezvous);
