/* Finding the node on which an elastic command fails. The first rank to exit may only have lost its peer, so
 * this tries the command without one node after another, a few times. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

enum { MAX_TRIES = 3, NEW_NODE_MS = 300000 };

/* The attempt before was going well, so whatever failed before that is settled. */
void command_note_added(struct step *step, struct core_job *job)
{
    for (size_t i = 0; i < job->former_node_count; i++)
        step->core->nodes[job->former_nodes[i]].mark = 1;
    for (size_t i = 0; i < job->worker_count; i++)
        job->workers[i]->is_added = job->is_growing && !step->core->nodes[job->workers[i]->node].mark;
    for (size_t i = 0; i < job->former_node_count; i++)
        step->core->nodes[job->former_nodes[i]].mark = 0;

    for (size_t i = 0; job->is_growing && i < job->suspect_count; i++)
        suspect_forget_error(&job->suspects[i]);
    job->is_growing = false;
}

static bool was_tried_without(const struct core_worker *worker)
{
    const struct suspect *suspect = core_suspect(worker->job, worker->node);
    return suspect && suspect->error;
}

/* A rank that has said why it failed is believed. Otherwise a node that has just been added comes first, and
 * then the rank's own. NULL if the command has failed without each of its nodes. */
static const struct core_worker *choose_rank(const struct step *step, const struct core_worker *failed)
{
    const struct core_job *job = failed->job;
    const struct core_worker *chosen = was_tried_without(failed) ? NULL : failed;
    for (size_t i = 0; !failed->has_error && !(chosen && chosen->is_added) && i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        bool is_new = other->is_added && step->now - other->placed_at < NEW_NODE_MS;
        if (!was_tried_without(other) && (is_new || !chosen))
            chosen = other;
    }
    return chosen;
}

static bool fits_without(struct core *core, const struct core_job *job, uint32_t node)
{
    core->nodes[node].mark = 1;
    bool fits = capacity_of_unmarked(core, job) >= job->demand.min_workers;
    core->nodes[node].mark = 0;
    return fits;
}

/* Nodes that were left out earlier stay out, for as long as the rest are enough. */
static void make_room(struct step *step, struct core_job *job, const struct suspect *latest)
{
    for (size_t i = 0; i < job->suspect_count; i++)
        if (&job->suspects[i] != latest && job->suspects[i].record.avoided_until &&
            histogram_capacity(&job->shape->total, job->demand.strategy) < job->demand.min_workers)
            avoidance_end(step, job, &job->suspects[i]);
}

bool command_blame_node(struct step *step, const struct core_worker *worker, const char *failure)
{
    struct core_job *job = worker->job;
    size_t tries = 0;
    for (size_t i = 0; i < job->suspect_count; i++)
        tries += job->suspects[i].error != NULL;
    const struct core_worker *chosen = tries < MAX_TRIES ? choose_rank(step, worker) : NULL;
    if (!chosen || !fits_without(step->core, job, chosen->node))
        return false;

    char *cause = chosen->node == worker->node
                      ? string_copy(failure)
                      : string_format("%s on node %s, perhaps because of a rank here", failure,
                                      step->core->nodes[worker->node].name);
    struct suspect *suspect = avoidance_note_failure(step, chosen, cause);
    suspect->error = cause;
    avoidance_begin(step, job, suspect, 0);
    make_room(step, job, suspect);
    return true;
}
