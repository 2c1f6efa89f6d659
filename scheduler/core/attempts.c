/* Each start of a command's ranks is an attempt. This says how one differs from the last. */
#include "base/memory.h"
#include "scheduler/core/step.h"

/* The ranks of one node are adjacent. */
static bool is_first_on_node(const struct core_job *job, size_t index)
{
    return index == 0 || job->workers[index]->node != job->workers[index - 1]->node;
}

static bool has_same_nodes(struct core *core, const struct core_job *job)
{
    size_t nodes = 0, former = 0;
    for (size_t i = 0; i < job->former_node_count; i++)
        core->nodes[job->former_nodes[i]].mark = 1;
    for (size_t i = 0; i < job->worker_count; i++) {
        nodes += is_first_on_node(job, i);
        former += is_first_on_node(job, i) && core->nodes[job->workers[i]->node].mark;
    }
    for (size_t i = 0; i < job->former_node_count; i++)
        core->nodes[job->former_nodes[i]].mark = 0;
    return nodes == former && nodes == job->former_node_count;
}

static void count_changes(struct step *step, struct core_job *job)
{
    bool has_failed = job->restarts > job->restarts_at_launch;
    bool is_resized = job->worker_count != job->world_size;
    bool is_moved = !is_resized && !has_same_nodes(step->core, job);
    bool is_restarted = has_failed || (!is_resized && !is_moved);
    job->other_restarts += is_restarted && !has_failed;
    job->moves += is_moved;
    job->resizes += is_resized;

    struct effect *effect = emit(step, EFFECT_NEW_ATTEMPT, job->workers[0]);
    effect->number =
        is_restarted * ATTEMPT_RESTARTED | is_moved * ATTEMPT_MOVED | is_resized * ATTEMPT_RESIZED;
}

void attempt_begin(struct step *step, struct core_job *job)
{
    if (job->next_worker > 0)
        count_changes(step, job);
    job->attempt = job->next_worker;
    job->restarts_at_launch = job->restarts;
    command_note_added(step, job);

    job->former_node_count = 0;
    for (size_t i = 0; i < job->worker_count; i++)
        if (is_first_on_node(job, i))
            *APPEND(job->former_nodes, job->former_node_count) = job->workers[i]->node;
}
