/* Interim generations, which survivors form by themselves while the scheduler is away.
 *
 * Each survivor finds out which members of the scheduler's latest generation still live, listens for a group
 * of those, and proposes it to them. The group begins once all have proposed the same. It must have more
 * workers than are merely unreachable, so two sides of a partition never both go on. It cannot roll back or
 * grow, since only the scheduler has checkpoints and workers to give.
 *
 * To the scheduler, the workers are still in the call to `train` of its latest generation. When it is back,
 * they leave the interim one as after a failure. */
#pragma once

#include "rpc/proto/elastic.pb-c.h"
#include "worker/elastic/peers.h"
#include "worker/elastic/rendezvous.h"

struct interim {
    struct rendezvous *rendezvous;
    size_t min_workers;

    pthread_mutex_t lock; /* over the rest */
    struct peers *peers;  /* NULL until the job has had more than `min_workers` */

    /* The scheduler's latest generation. They are NULL if no interim one can follow it. */
    RankAssignment *assignment;
    Members *members;
    uint64_t call;

    Proposal *current; /* this worker's latest, or one that stands for that generation */
};

/* Borrows the rendezvous. */
void interim_open(struct interim *interim, struct rendezvous *rendezvous, size_t min_workers);
void interim_close(struct interim *interim);

/* Before the scheduler's `listen` is answered: gives `state` this worker's address. */
void interim_listen(struct interim *interim, const RankAssignment *assignment, Endpoint *state);

/* Once the scheduler has called `train`. */
void interim_follow(struct interim *interim, uint64_t call);

/* No further one is formed until then. */
void interim_give_up(struct interim *interim);

/* For good: to its peers, this worker is now dead. */
void interim_withdraw(struct interim *interim);

/* Waits for a call from the scheduler, and returns false. But if the scheduler is away meanwhile and the
 * survivors agree, it returns true, and leaves the rendezvous as `listen` and `train` would. */
bool interim_await(struct interim *interim, const struct sharding *sharding, const Endpoint *state);

/* From the heartbeats' thread. While the scheduler is away, it aborts a group that has lost a member. */
void interim_watch(struct interim *interim, bool is_cut_off);
