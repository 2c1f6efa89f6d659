/* Finding the node on which an elastic command fails. The first rank to exit may only have lost its peer, so
 * this tries the command without one node after another, a few times. */
#include "base/memory.h"
#include "base/signals.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <signal.h>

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

/* A rank that has lost a peer exits, aborts, or dies of a broken pipe. */
static bool was_killed(int exit_code)
{
    int number = exit_signal(exit_code);
    return number && number != SIGABRT && number != SIGPIPE;
}

/* One whose node the command has not been tried without, and preferably has just grown onto; or NULL. */
static const struct core_worker *find_untried(const struct step *step, const struct core_job *job,
                                              bool must_be_new)
{
    const struct core_worker *found = NULL;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (was_tried_without(worker))
            continue;
        if (worker->is_added && step->now - worker->placed_at < NEW_NODE_MS)
            return worker;
        found = found ? found : worker;
    }
    return must_be_new ? NULL : found;
}

/* NULL if the command has failed without each of its nodes. */
static const struct core_worker *choose_rank(const struct step *step, const struct core_worker *failed,
                                             bool suspects_new_nodes)
{
    if (was_tried_without(failed))
        return find_untried(step, failed->job, false);
    const struct core_worker *added =
        suspects_new_nodes && !failed->is_added ? find_untried(step, failed->job, true) : NULL;
    return added ? added : failed;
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

/* A kill says little about a node, so restarts are used first. A rank that was killed, or has said why it
 * failed, is the one at fault. */
bool command_blame_node(struct step *step, const struct core_worker *worker, const char *failure,
                        int exit_code)
{
    struct core_job *job = worker->job;
    size_t tries = 0;
    for (size_t i = 0; i < job->suspect_count; i++)
        tries += job->suspects[i].error != NULL;
    if (tries >= MAX_TRIES || (was_killed(exit_code) && job->failures < job->demand.max_restarts))
        return false;

    const struct core_worker *chosen =
        choose_rank(step, worker, tries == 0 && !worker->has_error && !was_killed(exit_code));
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
