#include "worker/elastic/interim.h"

#include "rpc/proto/generation.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POLL_MS = 50 };

/* What the peers say */

/* NULL unless that rank has proposed a generation to follow the same one as we do. The caller frees it. */
static Proposal *proposal_of(const struct interim *interim, size_t rank)
{
    Proposal *proposal =
        message_unpack(&proposal__descriptor, message_bytes(peers_received(interim->peers, rank)));
    if (proposal && proposal->endpoint &&
        generation_of_scheduler(proposal->generation) == interim->assignment->generation)
        return proposal;
    message_free(proposal);
    return NULL;
}

/* The latest generation that we, or any of these survivors, have proposed. */
static uint64_t latest_proposed(const struct interim *interim, const Proposal *among)
{
    uint64_t latest = interim->current->generation;
    for (size_t i = 0; i < among->n_survivors; i++) {
        Proposal *theirs = proposal_of(interim, among->survivors[i]);
        latest = theirs && theirs->generation > latest ? theirs->generation : latest;
        message_free(theirs);
    }
    return latest;
}

static bool are_same(const Proposal *a, const Proposal *b)
{
    return a->generation == b->generation && a->n_survivors == b->n_survivors &&
           memcmp(a->survivors, b->survivors, a->n_survivors * sizeof *a->survivors) == 0;
}

/* What this worker should propose now, but for its endpoint; or NULL if no group is possible yet. */
static Proposal *consider(const struct interim *interim, uint64_t ended)
{
    size_t counts[PEER_STATE_COUNT] = {0};
    Proposal *proposal = message_create(&proposal__descriptor);
    for (uint32_t rank = 0; rank < interim->assignment->n_nodes; rank++) {
        counts[peers_state(interim->peers, rank)]++;
        if (peers_state(interim->peers, rank) == PEER_ALIVE)
            *APPEND(proposal->survivors, proposal->n_survivors) = rank;
    }

    uint64_t latest = latest_proposed(interim, proposal);
    proposal->generation = latest > ended ? latest : ended + 1;
    if (counts[PEER_UNKNOWN] == 0 && counts[PEER_ALIVE] >= interim->min_workers &&
        counts[PEER_ALIVE] > counts[PEER_UNREACHABLE] &&
        generation_of_scheduler(proposal->generation) == interim->assignment->generation)
        return proposal;
    message_free(proposal);
    return NULL;
}

/* Forming a generation */

static RankAssignment *assignment_in(const struct interim *interim, const Proposal *proposal)
{
    RankAssignment *assignment = message_copy(interim->assignment);
    assignment->leavers = 0;
    assignment->n_nodes = proposal->n_survivors;
    for (uint32_t rank = 0; rank < proposal->n_survivors; rank++) {
        assignment->nodes[rank] = interim->assignment->nodes[proposal->survivors[rank]];
        if (proposal->survivors[rank] == interim->assignment->rank)
            assignment->rank = rank;
    }
    return assignment;
}

/* Takes the proposal. If this worker cannot listen, it proposes nothing that the others accept. */
static void propose(struct interim *interim, Proposal *proposal, const struct sharding *sharding,
                    const Endpoint *state)
{
    Endpoint *endpoint = message_copy(state);
    if (rendezvous_listen(interim->rendezvous, assignment_in(interim, proposal), proposal->generation,
                          sharding, endpoint, &(struct error){0}) == STATUS_OK)
        proposal->endpoint = endpoint;
    else
        message_free(endpoint);

    struct text packed = {0};
    message_pack(proposal, &packed);
    peers_broadcast(interim->peers, &packed);
    text_free(&packed);
    message_free(interim->current);
    interim->current = proposal;
}

/* NULL until all have proposed the same as this worker. */
static Members *collect_members(const struct interim *interim)
{
    Members *members = message_copy(interim->members);
    MESSAGE_CLEAR(members, endpoints);
    for (size_t i = 0; members && i < interim->current->n_survivors; i++) {
        Proposal *theirs = proposal_of(interim, interim->current->survivors[i]);
        if (theirs && are_same(theirs, interim->current)) {
            *MESSAGE_APPEND(members, endpoints) = message_copy(theirs->endpoint);
        } else {
            message_free(members);
            members = NULL;
        }
        message_free(theirs);
    }
    return members;
}

/* One round. `ended` is the latest generation that this worker has been in, or had proposed before. */
static Members *negotiate(struct interim *interim, uint64_t ended, const struct sharding *sharding,
                          const Endpoint *state)
{
    peers_poll(interim->peers, POLL_MS);
    Proposal *proposal = consider(interim, ended);
    if (!proposal)
        return NULL;

    if (are_same(proposal, interim->current))
        message_free(proposal);
    else
        propose(interim, proposal, sharding, state);
    peers_poll(interim->peers, 0); /* the others need our proposal, even if we now go on */
    return collect_members(interim);
}

/* The scheduler's first request aborts an interim generation, but only one that is listening by then. So its
 * absence is checked once more at the end. */
static bool form(struct interim *interim, const struct sharding *sharding, const Endpoint *state)
{
    struct rendezvous *rendezvous = interim->rendezvous;
    uint64_t ended = interim->current->generation;
    Members *members = NULL;
    fprintf(stderr,
            "troupe: the group has ended and the scheduler is away, so this worker looks for its peers\n");
    while (actor_is_cut_off(rendezvous->actor) && !rendezvous->should_stop) {
        if (members) {
            fprintf(stderr, "troupe: the scheduler is away, and %zu of %zu workers go on without it\n",
                    members->n_endpoints, interim->assignment->n_nodes);
            actor_resume_call(rendezvous->actor, interim->call);
            rendezvous_begin(rendezvous, members);
            return true;
        }
        pthread_mutex_lock(&interim->lock);
        members = negotiate(interim, ended, sharding, state);
        pthread_mutex_unlock(&interim->lock);
    }
    message_free(members);
    return false;
}

bool interim_await(struct interim *interim, const struct sharding *sharding, const Endpoint *state)
{
    while (interim->members && actor_await_outage(interim->rendezvous->actor))
        if (form(interim, sharding, state))
            return true;
    return false;
}

/* Watching */

static bool has_lost_member(const struct interim *interim)
{
    const Proposal *current = interim->current;
    for (size_t i = 0; i < current->n_survivors; i++) {
        enum peer_state state = peers_state(interim->peers, current->survivors[i]);
        if (state == PEER_DEAD || state == PEER_UNREACHABLE)
            return true;
    }
    return latest_proposed(interim, current) > current->generation;
}

void interim_watch(struct interim *interim, bool is_cut_off)
{
    if (pthread_mutex_trylock(&interim->lock) != 0) /* the training thread is at it */
        return;

    if (interim->peers && !is_cut_off) {
        peers_hang_up(interim->peers);
    } else if (interim->members) {
        peers_poll(interim->peers, 0);
        if (rendezvous_observe(interim->rendezvous).is_training && has_lost_member(interim))
            rendezvous_abort(interim->rendezvous, interim->current->generation);
    }
    pthread_mutex_unlock(&interim->lock);
}

/* The scheduler's generations */

void interim_listen(struct interim *interim, const RankAssignment *assignment, Endpoint *state)
{
    pthread_mutex_lock(&interim->lock);
    if (!interim->peers && assignment->n_nodes > interim->min_workers &&
        !actor_has_private_scheduler(interim->rendezvous->actor))
        interim->peers = peers_open(assignment->host, interim->rendezvous->timeout_ms);
    if (interim->peers && !state->peer_address.data)
        state->peer_address = peers_address(interim->peers);
    pthread_mutex_unlock(&interim->lock);
}

void interim_give_up(struct interim *interim)
{
    pthread_mutex_lock(&interim->lock);
    message_free(interim->assignment);
    message_free(interim->members);
    message_free(interim->current);
    interim->assignment = NULL;
    interim->members = NULL;
    interim->current = NULL;
    pthread_mutex_unlock(&interim->lock);
}

void interim_withdraw(struct interim *interim)
{
    interim_give_up(interim);
    pthread_mutex_lock(&interim->lock);
    peers_close(interim->peers);
    interim->peers = NULL;
    pthread_mutex_unlock(&interim->lock);
}

void interim_follow(struct interim *interim, uint64_t call)
{
    const struct rendezvous *rendezvous = interim->rendezvous;
    const RankAssignment *assignment = rendezvous->assignment;
    interim_give_up(interim);
    if (!interim->peers || assignment->n_nodes <= interim->min_workers || rendezvous_is_leaver(rendezvous))
        return;

    pthread_mutex_lock(&interim->lock);
    interim->assignment = message_copy(assignment);
    interim->members = message_copy(rendezvous->members);
    interim->call = call;
    Proposal *current = interim->current = message_create(&proposal__descriptor);
    current->generation = generation_of_workers(assignment->generation);
    for (uint32_t rank = 0; rank < assignment->n_nodes; rank++)
        *APPEND(current->survivors, current->n_survivors) = rank;
    peers_set(interim->peers, interim->members, assignment->n_nodes, assignment->rank);
    pthread_mutex_unlock(&interim->lock);
}

void interim_open(struct interim *interim, struct rendezvous *rendezvous, size_t min_workers)
{
    *interim = (struct interim){rendezvous, .min_workers = min_workers};
    pthread_mutex_init(&interim->lock, NULL);
}

void interim_close(struct interim *interim)
{
    interim_withdraw(interim);
    pthread_mutex_destroy(&interim->lock);
}
