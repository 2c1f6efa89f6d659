/* Workers that all reach the scheduler, but not each other. Each reports the ranks that it could not connect
 * with. The worker with the most such peers is evicted, and then the next, until no pair is left. */
#include "base/memory.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

enum { BACK_OFF_TIMEOUTS = 6 }; /* since each try holds the group up for one recovery.timeout */

void partition_note(struct core_worker *worker, const uint32_t *ranks, size_t count)
{
    worker->unreachable_count = 0;
    for (size_t i = 0; i < count; i++)
        *APPEND(worker->unreachable, worker->unreachable_count) = ranks[i];
}

/* Both by rank. An evicted member becomes NULL. */
struct partition {
    size_t count;
    struct core_worker **members;
    bool *is_cut; /* [count][count] */
};

static struct partition partition_of(const struct core_job *job)
{
    size_t count = job->world_size + job->leavers;
    struct partition partition = {count, memory_new(count, sizeof *partition.members),
                                  memory_new(count * count, sizeof(bool))};
    for (size_t i = 0; i < job->worker_count; i++) {
        struct core_worker *worker = job->workers[i];
        if (!worker->is_member || worker->rank >= count)
            continue;

        partition.members[worker->rank] = worker;
        for (size_t j = 0; j < worker->unreachable_count; j++) {
            size_t peer = worker->unreachable[j];
            if (peer < count && peer != worker->rank)
                partition.is_cut[worker->rank * count + peer] =
                    partition.is_cut[peer * count + worker->rank] = true;
        }
    }
    return partition;
}

static bool is_cut(const struct partition *partition, size_t a, size_t b)
{
    return partition->members[a] && partition->members[b] && partition->is_cut[a * partition->count + b];
}

/* The member with the highest goes first, and 0 stays. Newcomers come before all others if the rest are
 * enough, since they hold no state. Among equals, one whose earlier peers were evicted is likelier to be the
 * cause. */
static size_t blame_of(const struct partition *partition, size_t rank, bool spares_survivors)
{
    size_t peers = 0;
    for (size_t peer = 0; peer < partition->count; peer++)
        peers += is_cut(partition, rank, peer);
    if (peers == 0)
        return 0;

    const struct core_worker *worker = partition->members[rank];
    peers += spares_survivors && !worker->has_entered ? partition->count : 0;
    return 4 * peers + 2 * (size_t)worker->has_lost_peers + !worker->has_entered;
}

/* NULL if all that are left can reach each other. */
static struct core_worker *choose(const struct partition *partition, const struct core_job *job)
{
    size_t survivors = 0, highest = 0;
    for (size_t rank = 0; rank < partition->count; rank++)
        survivors += partition->members[rank] && partition->members[rank]->has_entered;

    struct core_worker *chosen = NULL;
    for (size_t rank = 0; rank < partition->count; rank++) {
        size_t blame = blame_of(partition, rank, survivors >= job->demand.min_workers);
        if (blame > 0 && blame >= highest) {
            highest = blame;
            chosen = partition->members[rank];
        }
    }
    return chosen;
}

static char *describe(const struct core *core, const struct partition *partition, size_t rank)
{
    struct text cause = {0};
    const struct core_worker *previous = NULL;
    text_printf(&cause, "rank %zu on node %s could not connect with node", rank,
                core->nodes[partition->members[rank]->node].name);
    for (size_t peer = 0; peer < partition->count; peer++) {
        const struct core_worker *other = partition->members[peer];
        if (!is_cut(partition, rank, peer) || (previous && previous->node == other->node))
            continue;
        text_printf(&cause, "%s %s", previous ? "," : "", core->nodes[other->node].name);
        previous = other;
    }
    text_printf(&cause, "; check the network, and --advertise");
    return cause.data;
}

bool partition_resolve(struct step *step, struct core_job *job)
{
    struct partition partition = partition_of(job);
    char *first_cause = NULL;
    for (struct core_worker *worker; (worker = choose(&partition, job));) {
        char *cause = describe(step->core, &partition, worker->rank);
        if (!blame_node(step, worker, cause, BACK_OFF_TIMEOUTS * job->demand.timeout_ms)) {
            free(cause);
            break;
        }

        for (size_t peer = 0; peer < partition.count; peer++)
            if (is_cut(&partition, worker->rank, peer))
                partition.members[peer]->has_lost_peers = true;
        partition.members[worker->rank] = NULL;
        training_evict(step, worker, 0);
        if (first_cause)
            free(cause);
        else
            first_cause = cause;
    }

    free(partition.is_cut);
    free(partition.members);
    if (first_cause)
        job_excuse_failure(job, first_cause);
    return first_cause != NULL;
}
