#include "scheduler/core/room.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_IDLE_SHAPES = 32 }; /* kept in case they are wanted again */
#define NO_NODE UINT32_MAX

static void tally_move(struct tally *tally, int32_t from, int32_t to)
{
    tally->counts[from]--;
    tally->counts[to]++;
    tally->seats += to - from;
    tally->nodes += (to > 0) - (from > 0);
    if (to > tally->most)
        tally->most = to;
    while (tally->most > 0 && tally->counts[tally->most] == 0)
        tally->most--;
}

int64_t tally_room(const struct tally *tally, enum strategy strategy)
{
    return strategy == STRATEGY_STRICT_PACK     ? tally->most
           : strategy == STRATEGY_STRICT_SPREAD ? tally->nodes
                                                : tally->seats;
}

static bool has_labels(const char *offered, const char *wanted)
{
    for (size_t length; *wanted; wanted += length) {
        length = strcspn(wanted, "\n") + 1;
        const char *line = offered;
        while (*line && strncmp(line, wanted, length) != 0)
            line += strcspn(line, "\n") + 1;
        if (!*line)
            return false;
    }
    return true;
}

static int32_t seats_in(const struct shape *shape, const struct core *core, uint32_t node, int64_t cpus,
                        int64_t gpus)
{
    if (core->nodes[node].state != NODE_UP || core->nodes[node].drain || !shape->nodes[node].has_labels)
        return 0;

    int64_t seats = CORE_MOST_WORKERS;
    if (shape->cpus > 0 && cpus / shape->cpus < seats)
        seats = cpus / shape->cpus;
    if (shape->gpus > 0 && gpus / shape->gpus < seats)
        seats = gpus / shape->gpus;
    return seats > 0 ? (int32_t)seats : 0;
}

static void leave_ring(struct shape *shape, uint32_t node)
{
    const struct standing *standing = &shape->nodes[node];
    shape->nodes[standing->previous].next = standing->next;
    shape->nodes[standing->next].previous = standing->previous;
    if (shape->rings[standing->free] == node)
        shape->rings[standing->free] = standing->next == node ? NO_NODE : standing->next;
}

/* At its end, so that nodes with equal room take turns. */
static void enter_ring(struct shape *shape, uint32_t node)
{
    struct standing *standing = &shape->nodes[node];
    uint32_t *first = &shape->rings[standing->free];
    if (*first == NO_NODE)
        *first = standing->previous = node;

    standing->next = *first;
    standing->previous = shape->nodes[*first].previous;
    shape->nodes[standing->previous].next = node;
    shape->nodes[*first].previous = node;
}

static void shape_update(struct shape *shape, const struct core *core, uint32_t index)
{
    const struct core_node *node = &core->nodes[index];
    struct standing *standing = &shape->nodes[index];
    int32_t free = seats_in(shape, core, index, node->free_cpus, __builtin_popcountll(node->free_gpus));
    int32_t whole = seats_in(shape, core, index, node->cpus, __builtin_popcountll(node->gpus));
    tally_move(&shape->free, standing->free, free);
    tally_move(&shape->whole, standing->whole, whole);

    if (standing->free > 0)
        leave_ring(shape, index);
    standing->free = free;
    standing->whole = whole;
    if (standing->free > 0)
        enter_ring(shape, index);
}

/* For arrays by node, which grow with the nodes. */
static void *array_by_node(const struct core *core, size_t size)
{
    size_t capacity = 1;
    while (capacity < core->node_count)
        capacity *= 2;
    return memory_new(capacity, size);
}

struct shape *shape_acquire(struct core *core, const struct demand *demand)
{
    const char *labels = demand->labels ? demand->labels : "";
    for (size_t i = 0; i < core->shape_count; i++) {
        struct shape *shape = core->shapes[i];
        if (shape->cpus == demand->cpus && shape->gpus == demand->gpus &&
            strcmp(shape->labels, labels) == 0) {
            shape->users++;
            return shape;
        }
    }

    struct shape *shape = *APPEND(core->shapes, core->shape_count) = memory_new(1, sizeof *shape);
    shape->cpus = demand->cpus;
    shape->gpus = demand->gpus;
    shape->labels = string_copy(labels);
    shape->users = 1;
    shape->nodes = array_by_node(core, sizeof *shape->nodes);
    memset(shape->rings, 0xFF, sizeof shape->rings);
    for (uint32_t node = 0; node < core->node_count; node++) {
        shape->nodes[node].has_labels = has_labels(core->nodes[node].labels, labels);
        shape_update(shape, core, node);
    }
    return shape;
}

void shape_release(struct core *core, struct shape *shape)
{
    if (shape->users > 0 && (--shape->users > 0 || core->shape_count <= MOST_IDLE_SHAPES))
        return;

    size_t at = 0;
    while (core->shapes[at] != shape)
        at++;
    core->shapes[at] = core->shapes[--core->shape_count];
    free(shape->nodes);
    free(shape->labels);
    free(shape);
}

void prospect_open(struct prospect *prospect, const struct core *core, const struct shape *shape)
{
    prospect->shape = shape;
    prospect->tally = shape->free;
    prospect->nodes = array_by_node(core, sizeof *prospect->nodes);
    for (size_t node = 0; node < core->node_count; node++)
        prospect->nodes[node].seats = shape->nodes[node].free;
}

void prospect_close(struct prospect *prospect)
{
    free(prospect->nodes);
}

static void prospect_update(struct prospect *prospect, const struct core *core, uint32_t index)
{
    const struct core_node *node = &core->nodes[index];
    struct vacancy *vacancy = &prospect->nodes[index];
    int32_t seats = seats_in(prospect->shape, core, index, node->free_cpus + vacancy->cpus,
                             __builtin_popcountll(node->free_gpus) + vacancy->gpus);
    tally_move(&prospect->tally, vacancy->seats, seats);
    vacancy->seats = seats;
}

void prospect_count(struct prospect *prospect, const struct core *core, const struct core_worker *worker,
                    int sign)
{
    prospect->nodes[worker->node].cpus += sign * worker->job->demand.cpus;
    prospect->nodes[worker->node].gpus += sign * __builtin_popcountll(worker->gpus);
    prospect_update(prospect, core, worker->node);
}

void room_update(struct core *core, uint32_t node)
{
    for (size_t i = 0; i < core->shape_count; i++)
        shape_update(core->shapes[i], core, node);
    for (size_t i = 0; i < CORE_GUARDS; i++)
        if (core->guards[i])
            prospect_update(&core->guards[i]->prospect, core, node);
    core->needs_pass = true;
}

void room_admit(struct core *core, uint32_t node)
{
    bool is_new = node == core->node_count;
    core->node_count += is_new;
    for (size_t i = 0; i < core->shape_count; i++) {
        struct shape *shape = core->shapes[i];
        if (is_new)
            shape->nodes = memory_grow(shape->nodes, node, sizeof *shape->nodes);
        shape->nodes[node].has_labels = has_labels(core->nodes[node].labels, shape->labels);
    }
    for (size_t i = 0; is_new && i < CORE_GUARDS; i++)
        if (core->guards[i])
            core->guards[i]->prospect.nodes =
                memory_grow(core->guards[i]->prospect.nodes, node, sizeof(struct vacancy));
    room_update(core, node);
}

uint64_t lowest_gpus(uint64_t free_gpus, uint32_t count)
{
    uint64_t rest = free_gpus;
    for (; count > 0; count--)
        rest &= rest - 1;
    return free_gpus ^ rest;
}

/* Takes the worker's room, or with a `sign` of -1 gives it back. */
static void charge(struct core *core, const struct core_worker *worker, int sign)
{
    struct core_node *node = &core->nodes[worker->node];
    *(worker->seat ? &worker->seat->free_cpus : &node->free_cpus) -= sign * worker->job->demand.cpus;
    *(worker->seat ? &worker->seat->free_gpus : &node->free_gpus) ^= worker->gpus;
    if (worker->seat)
        return;

    for (size_t i = 0; i < CORE_GUARDS; i++)
        if (core->guards[i] && worker->serial > core->guards[i]->since)
            prospect_count(&core->guards[i]->prospect, core, worker, sign);
    room_update(core, worker->node);
}

struct core_worker *room_take(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
                              struct core_worker *seat)
{
    struct core_worker *worker = *APPEND(job->workers, job->worker_count) = memory_new(1, sizeof *worker);
    *worker = (struct core_worker){
        .job = job,
        .node = node,
        .gpus = gpus,
        .serial = ++core->placements,
        .next = core->nodes[node].workers,
        .seat = seat,
        .free_cpus = job->demand.cpus,
        .free_gpus = gpus,
    };
    if (worker->next)
        worker->next->previous = worker;
    core->nodes[node].workers = worker;
    charge(core, worker, 1);
    return worker;
}

void room_release(struct core *core, struct core_worker *worker)
{
    struct core_job *job = worker->job;
    charge(core, worker, -1);
    *(worker->previous ? &worker->previous->next : &core->nodes[worker->node].workers) = worker->next;
    if (worker->next)
        worker->next->previous = worker->previous;

    size_t at = job->worker_count - 1;
    while (job->workers[at] != worker)
        at--;
    memmove(job->workers + at, job->workers + at + 1, (--job->worker_count - at) * sizeof *job->workers);
    free(worker);
}

/* Each node's mark becomes its count of the job's workers that stay, or 0 again. */
static void mark_nodes(struct core *core, const struct core_job *job, bool is_counting)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        uint32_t *mark = &core->nodes[job->workers[i]->node].mark;
        *mark = is_counting ? *mark + worker_stays(job->workers[i]) : 0;
    }
}

int64_t room_for(const struct core_job *job)
{
    enum strategy strategy = job->demand.strategy;
    int64_t room = tally_room(&job->shape->free, strategy);
    for (size_t i = 0; strategy >= STRATEGY_STRICT_PACK && i < job->worker_count; i++) {
        int32_t seats = job->shape->nodes[job->workers[i]->node].free;
        if (worker_stays(job->workers[i]))
            room = strategy == STRATEGY_STRICT_PACK ? seats : room - (seats > 0);
    }
    return room;
}

/* Of the nodes that the job is on and that have room, the one where it has fewest. */
static uint32_t choose_used(const struct core *core, const struct core_job *job)
{
    uint32_t best = NO_NODE;
    for (size_t i = 0; i < job->worker_count; i++) {
        uint32_t node = job->workers[i]->node, mark = core->nodes[node].mark;
        if (mark > 0 && job->shape->nodes[node].free > 0 &&
            (best == NO_NODE || mark < core->nodes[best].mark))
            best = node;
    }
    return best;
}

/* The roomiest that the job is not on. */
static uint32_t choose_unused(const struct core *core, const struct shape *shape)
{
    for (int32_t seats = shape->free.most; seats > 0; seats--) {
        uint32_t node = shape->rings[seats];
        for (int32_t left = shape->free.counts[seats]; left > 0; left--, node = shape->nodes[node].next)
            if (core->nodes[node].mark == 0)
                return node;
    }
    return NO_NODE;
}

/* The tightest that seats them all, which keeps large nodes for large gangs; or else the roomiest. */
static uint32_t choose_tightest(const struct shape *shape, int32_t wanted)
{
    while (wanted < shape->free.most && shape->free.counts[wanted] == 0)
        wanted++;
    return shape->rings[wanted < shape->free.most ? wanted : shape->free.most];
}

/* Rank 0 of a command that starts again goes where the lowest rank was that still has its node: a script may
 * keep state outside its folder. */
static uint32_t choose_survivor(const struct core_job *job, uint32_t count)
{
    int32_t needed = job->demand.strategy == STRATEGY_STRICT_PACK ? (int32_t)count : 1;
    for (size_t i = 0; job->worker_count == 0 && i < job->former_node_count; i++)
        if (job->shape->nodes[job->former_nodes[i]].free >= needed)
            return job->former_nodes[i];
    return NO_NODE;
}

void room_claim(struct core *core, struct core_job *job, uint32_t count)
{
    bool spreads = job->demand.strategy == STRATEGY_SPREAD || job->demand.strategy == STRATEGY_STRICT_SPREAD;
    mark_nodes(core, job, true);
    for (; count > 0; count--) {
        uint32_t node = choose_survivor(job, count);
        if (node == NO_NODE)
            node = spreads ? choose_unused(core, job->shape) : choose_used(core, job);
        if (node == NO_NODE)
            node = spreads ? choose_used(core, job) : choose_tightest(job->shape, (int32_t)count);
        room_take(core, job, node, lowest_gpus(core->nodes[node].free_gpus, job->demand.gpus), NULL);
        core->nodes[node].mark++;
    }
    mark_nodes(core, job, false);
}
