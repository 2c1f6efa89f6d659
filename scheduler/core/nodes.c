/* Nodes join, fall silent, are drained and are lost, and their workers with them. */
#include "base/memory.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

static void add_node(struct core *core, const struct event *event)
{
    if (event->node == core->node_count)
        core->nodes = memory_grow(core->nodes, core->node_count, sizeof *core->nodes);
    struct core_node *node = &core->nodes[event->node];
    if (!node->name || node->state == NODE_LOST) {
        uint64_t gpus = event->gpus < CORE_MAX_GPUS ? (UINT64_C(1) << event->gpus) - 1 : UINT64_MAX;
        free(node->name);
        free(node->labels);
        free(node->record.cause);
        *node = (struct core_node){string_copy(event->text),
                                   string_copy(event->labels ? event->labels : ""),
                                   .cpus = event->cpus,
                                   .free_cpus = (double)event->cpus,
                                   .memory = event->memory,
                                   .free_memory = event->memory,
                                   .gpus = gpus,
                                   .free_gpus = gpus};
        fair_share_count_node(core, node, 1);
    }
    node->state = NODE_UP;
    node->heard = event->now;
    capacity_add_node(core, event->node);
}

/* A group's actors may have been waiting for the node. */
static void wake_groups(struct step *step, const struct core_node *node)
{
    for (const struct core_worker *worker = node->workers; worker; worker = worker->next)
        if (worker->job->demand.kind == KIND_GROUP)
            job_touch(step, worker->job);
}

/* Workers are listed newest first, so an actor goes before the seat that it sits in. */
static void lose_workers(struct step *step, uint32_t index, int64_t silence, const char *how)
{
    const struct core_node *node = &step->core->nodes[index];
    for (struct core_worker *worker = node->workers, *next; worker; worker = next) {
        next = worker->next;
        const struct core_job *job = worker->job;
        if (silence <= (worker->seat ? worker->seat->job : job)->demand.timeout_ms)
            continue;

        emit(step, EFFECT_STOP, worker); /* in case the node is listening after all */
        worker_lose(step, worker,
                    job->demand.kind == KIND_ACTOR
                        ? string_format("it was lost with node %s, %s", node->name, how)
                        : string_format("rank %u was lost with node %s, %s", worker->rank, node->name, how),
                    1);
    }
}

static void mark_lost(struct core *core, uint32_t node)
{
    core->nodes[node].state = NODE_LOST;
    fair_share_count_node(core, &core->nodes[node], -1);
    capacity_update(core, node);
}

static void lose_node(struct step *step, uint32_t index)
{
    const struct core_node *node = &step->core->nodes[index];
    const char *how = node->drain == DRAIN_SHUTDOWN ? "its agent was shut down"
                      : node->state == NODE_SILENT  ? "it fell silent"
                                                    : "its agent went away";
    mark_lost(step->core, index);
    lose_workers(step, index, INT64_MAX, "whose agent went away");
    *emit(step, EFFECT_DROP_NODE, NULL) = (struct effect){EFFECT_DROP_NODE, index, .text = string_copy(how)};
}

/* As when a driver hangs. The job must not wait for such a process for ever. */
static void give_up_unkillable(struct step *step, uint32_t index)
{
    for (struct core_worker *worker = step->core->nodes[index].workers, *next; worker; worker = next) {
        next = worker->next;
        if (worker->state != WORKER_STOPPING || worker->has_ended ||
            step->now - worker->stopped_at - worker->grace_ms <= CORE_UNKILLABLE_MS)
            continue;

        avoidance_begin_for_all(step, index,
                                string_format("a process of job %u could not be killed", worker->job->id));
        worker_lose(step, worker, NULL, 0);
    }
}

static void check_node(struct step *step, uint32_t index)
{
    struct core_node *node = &step->core->nodes[index];
    int64_t silence = step->now - node->heard;
    if (node->state == NODE_DISCONNECTED && silence > CORE_RECONNECT_MS)
        lose_node(step, index);
    if (node->state == NODE_UP)
        give_up_unkillable(step, index);
    if (node->state == NODE_LOST || silence <= CORE_NODE_SILENCE_MS)
        return;

    if (node->state == NODE_UP) {
        node->state = NODE_SILENT;
        capacity_update(step->core, index);
    }
    lose_workers(step, index, silence, "which fell silent (recovery.timeout)");
    if (!node->workers && silence > CORE_NODE_TIMEOUT_MS)
        lose_node(step, index);
}

/* What cannot move without a loss is left to finish, unless the node is shutting down. */
static void drain_node(struct step *step, uint32_t index, enum drain drain)
{
    struct core_node *node = &step->core->nodes[index];
    node->drain = node->drain == DRAIN_SHUTDOWN ? DRAIN_SHUTDOWN : drain;
    capacity_update(step->core, index);
    for (struct core_worker *worker = node->workers; drain && worker; worker = worker->next)
        if (drain == DRAIN_SHUTDOWN || worker->job->preemptible_at)
            worker_drain(step, worker,
                         string_format("node %s was %s", node->name,
                                       drain == DRAIN_SHUTDOWN ? "shut down" : "drained"));
}

void node_take_event(struct step *step, const struct event *event)
{
    struct core_node *node = &step->core->nodes[event->node];
    if (node->state == NODE_LOST)
        return;

    if (event->kind == EVENT_NODE_LOST) {
        lose_node(step, event->node);
    } else if (event->kind == EVENT_NODE_DRAINED) {
        drain_node(step, event->node, (enum drain)event->number);
    } else if (event->kind == EVENT_NODE_CLEARED) {
        avoidance_clear(step, event->node);
    } else {
        node->heard = step->now;
        if (event->kind == EVENT_NODE_HEARD && node->state == NODE_UP)
            return;
        node->state = event->kind == EVENT_NODE_HEARD ? NODE_UP : NODE_DISCONNECTED;
        capacity_update(step->core, event->node);
        wake_groups(step, node);
        for (const struct core_worker *worker = node->workers; worker; worker = worker->next)
            if (worker->job->break_reason)
                job_touch(step, worker->job);
    }
}

void node_take_join(struct step *step, const struct event *event)
{
    struct core *core = step->core;
    if (event->node < core->node_count && core->nodes[event->node].state == NODE_LOST)
        avoidance_clear(step, event->node); /* its agent has restarted, as it would after a repair */
    add_node(core, event);
    wake_groups(step, &core->nodes[event->node]);
}

void nodes_tick(struct step *step)
{
    for (uint32_t node = 0; node < step->core->node_count; node++)
        check_node(step, node);
}

void core_restore_node(struct core *core, const struct event *joined, enum drain drain, bool is_lost)
{
    add_node(core, joined);
    core->nodes[joined->node].state = NODE_SILENT;
    core->nodes[joined->node].drain = drain;
    (is_lost ? mark_lost : capacity_update)(core, joined->node);
}
