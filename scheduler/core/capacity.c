#include "scheduler/core/capacity.h"

#include "base/memory.h"
#include "scheduler/core/step.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_IDLE_SHAPES = 32 }; /* kept in case they are wanted again */
#define NO_NODE UINT32_MAX

static void histogram_move(struct slot_histogram *histogram, int32_t from, int32_t to)
{
    histogram->counts[from]--;
    histogram->counts[to]++;
    histogram->slots += to - from;
    histogram->nodes += (to > 0) - (from > 0);
    if (to > histogram->most)
        histogram->most = to;
    while (histogram->most > 0 && histogram->counts[histogram->most] == 0)
        histogram->most--;
}

int64_t histogram_capacity(const struct slot_histogram *histogram, enum strategy strategy)
{
    return strategy == STRATEGY_STRICT_PACK     ? histogram->most
           : strategy == STRATEGY_STRICT_SPREAD ? histogram->nodes
                                                : histogram->slots;
}

bool job_fits(const struct slot_histogram *histogram, const struct core_job *job)
{
    return histogram_capacity(histogram, job->demand.strategy) >= job->demand.min_workers;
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

static int32_t slots_for(const struct shape *shape, double cpus, int64_t memory, int64_t by_gpus)
{
    int64_t slots = CORE_MAX_WORKERS;
    if (shape->each.cpus > 0 && cpus / shape->each.cpus < (double)slots)
        slots = (int64_t)(cpus / shape->each.cpus);
    if (shape->each.memory > 0 && memory / shape->each.memory < slots)
        slots = memory / shape->each.memory;
    if (shape->each.gpu_shares > 0 && by_gpus < slots)
        slots = by_gpus;
    return slots > 0 ? (int32_t)slots : 0;
}

/* The workers that so many GPUs hold. A share cannot span two. */
static int64_t slots_in_gpus(const struct shape *shape, int64_t gpus)
{
    int64_t each = shape->each.gpu_shares;
    return each == 0               ? 0
           : each < CORE_WHOLE_GPU ? gpus * (CORE_WHOLE_GPU / each)
                                   : gpus * CORE_WHOLE_GPU / each;
}

static int32_t total_slots(const struct shape *shape, const struct core_node *node)
{
    return slots_for(shape, (double)node->cpus, node->memory,
                     slots_in_gpus(shape, __builtin_popcountll(node->gpus)));
}

static int32_t free_slots(const struct shape *shape, const struct core_node *node,
                          const struct freed_resources *freed)
{
    int64_t whole = __builtin_popcountll(node->free_gpus), in_parts = 0, each = shape->each.gpu_shares;
    for (uint64_t used = each > 0 ? node->gpus & ~node->free_gpus : 0; used; used &= used - 1) {
        int gpu = __builtin_ctzll(used),
            left = CORE_WHOLE_GPU - node->taken_shares[gpu] + freed->gpu_shares[gpu];
        whole += left == CORE_WHOLE_GPU;
        in_parts += left < CORE_WHOLE_GPU && left >= each ? left / each : 0;
    }
    return slots_for(shape, node->free_cpus + freed->cpus, node->free_memory + freed->memory,
                     slots_in_gpus(shape, whole) + in_parts);
}

static bool is_usable(const struct shape *shape, const struct core *core, uint32_t index)
{
    const struct core_node *node = &core->nodes[index];
    bool is_avoided = node->record.avoided_until || shape->nodes[index].is_avoided;
    return node->state == NODE_UP && !node->drain && !is_avoided && shape->nodes[index].has_labels;
}

static void leave_ring(struct shape *shape, uint32_t node)
{
    const struct node_slots *node_slots = &shape->nodes[node];
    shape->nodes[node_slots->previous].next = node_slots->next;
    shape->nodes[node_slots->next].previous = node_slots->previous;
    if (shape->rings[node_slots->free] == node)
        shape->rings[node_slots->free] = node_slots->next == node ? NO_NODE : node_slots->next;
}

/* At its end, so that nodes with equal capacity take turns. */
static void enter_ring(struct shape *shape, uint32_t node)
{
    struct node_slots *node_slots = &shape->nodes[node];
    uint32_t *first = &shape->rings[node_slots->free];
    if (*first == NO_NODE)
        *first = node_slots->previous = node;

    node_slots->next = *first;
    node_slots->previous = shape->nodes[*first].previous;
    shape->nodes[node_slots->previous].next = node;
    shape->nodes[*first].previous = node;
}

static void shape_update(struct shape *shape, const struct core *core, uint32_t index)
{
    static const struct freed_resources nothing;
    struct node_slots *node_slots = &shape->nodes[index];
    bool takes_work = is_usable(shape, core, index);
    int32_t free = takes_work ? free_slots(shape, &core->nodes[index], &nothing) : 0;
    int32_t total = takes_work ? total_slots(shape, &core->nodes[index]) : 0;
    histogram_move(&shape->free, node_slots->free, free);
    histogram_move(&shape->total, node_slots->total, total);

    if (node_slots->free > 0)
        leave_ring(shape, index);
    node_slots->free = free;
    node_slots->total = total;
    if (node_slots->free > 0)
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

static bool is_same_shape(const struct shape *a, const struct shape *b)
{
    return a->each.cpus == b->each.cpus && a->each.gpu_shares == b->each.gpu_shares &&
           a->each.memory == b->each.memory && strcmp(a->labels, b->labels) == 0 &&
           a->avoided_count == b->avoided_count &&
           (b->avoided_count == 0 ||
            memcmp(a->avoided, b->avoided, a->avoided_count * sizeof *a->avoided) == 0);
}

/* Takes the list of avoided nodes. */
static struct shape *shape_create(struct core *core, const struct shape *wanted)
{
    struct shape *shape = *APPEND(core->shapes, core->shape_count) = memory_new(1, sizeof *shape);
    *shape = *wanted;
    shape->labels = string_copy(wanted->labels);
    shape->nodes = array_by_node(core, sizeof *shape->nodes);
    memset(shape->rings, 0xFF, sizeof shape->rings);
    for (size_t i = 0; i < shape->avoided_count; i++)
        shape->nodes[shape->avoided[i]].is_avoided = true;
    for (uint32_t node = 0; node < core->node_count; node++) {
        shape->nodes[node].has_labels = has_labels(core->nodes[node].labels, shape->labels);
        shape_update(shape, core, node);
    }
    return shape;
}

struct shape *shape_acquire(struct core *core, const struct core_job *job)
{
    const struct demand *demand = &job->demand;
    struct shape wanted = {demand_resources(demand), (char *)(demand->labels ? demand->labels : ""),
                           .users = 1};
    for (size_t i = 0; i < job->suspect_count; i++)
        if (job->suspects[i].record.avoided_until)
            *APPEND(wanted.avoided, wanted.avoided_count) = job->suspects[i].node;

    for (size_t i = 0; i < core->shape_count; i++) {
        if (is_same_shape(core->shapes[i], &wanted)) {
            free(wanted.avoided);
            core->shapes[i]->users++;
            return core->shapes[i];
        }
    }
    return shape_create(core, &wanted);
}

void shape_release(struct core *core, struct shape *shape)
{
    if (shape->users > 0 && (--shape->users > 0 || core->shape_count <= MAX_IDLE_SHAPES))
        return;

    size_t at = 0;
    while (core->shapes[at] != shape)
        at++;
    core->shapes[at] = core->shapes[--core->shape_count];
    free(shape->nodes);
    free(shape->labels);
    free(shape->avoided);
    free(shape);
}

void projection_open(struct projection *projection, const struct core *core, const struct shape *shape)
{
    projection->shape = shape;
    projection->histogram = shape->free;
    projection->nodes = array_by_node(core, sizeof *projection->nodes);
    for (size_t node = 0; node < core->node_count; node++)
        projection->nodes[node].slots = shape->nodes[node].free;
}

void projection_close(struct projection *projection)
{
    free(projection->nodes);
}

static void projection_update(struct projection *projection, const struct core *core, uint32_t index)
{
    const struct shape *shape = projection->shape;
    struct freed_resources *freed = &projection->nodes[index];
    int32_t slots = is_usable(shape, core, index) ? free_slots(shape, &core->nodes[index], freed) : 0;
    histogram_move(&projection->histogram, freed->slots, slots);
    freed->slots = slots;
}

/* Adds what the worker takes of each GPU. Returns those of its own that then have none. */
static uint64_t add_shares(int16_t shares[static CORE_MAX_GPUS], const struct core_worker *worker, int sign)
{
    int each = worker->job->demand.gpu_share ? (int)worker->job->demand.gpu_share : CORE_WHOLE_GPU;
    uint64_t emptied = 0;
    for (uint64_t gpus = worker->gpus; gpus; gpus &= gpus - 1) {
        int gpu = __builtin_ctzll(gpus);
        shares[gpu] = (int16_t)(shares[gpu] + sign * each);
        emptied |= (uint64_t)(shares[gpu] == 0) << gpu;
    }
    return emptied;
}

void projection_count(struct projection *projection, const struct core *core,
                      const struct core_worker *worker, int sign)
{
    struct freed_resources *freed = &projection->nodes[worker->node];
    freed->cpus += sign * worker_resources(worker).cpus;
    freed->memory += sign * worker->job->demand.memory;
    add_shares(freed->gpu_shares, worker, sign);
    projection_update(projection, core, worker->node);
}

void capacity_update(struct core *core, uint32_t node)
{
    for (size_t i = 0; i < core->shape_count; i++)
        shape_update(core->shapes[i], core, node);
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        if (core->reservations[i])
            projection_update(&core->reservations[i]->projection, core, node);
    core->needs_pass = true;
}

void capacity_add_node(struct core *core, uint32_t node)
{
    bool is_new = node == core->node_count;
    core->node_count += is_new;
    for (size_t i = 0; i < core->shape_count; i++) {
        struct shape *shape = core->shapes[i];
        if (is_new)
            shape->nodes = memory_grow(shape->nodes, node, sizeof *shape->nodes);
        shape->nodes[node].has_labels = has_labels(core->nodes[node].labels, shape->labels);
    }
    for (size_t i = 0; is_new && i < CORE_RESERVATIONS; i++)
        if (core->reservations[i])
            core->reservations[i]->projection.nodes =
                memory_grow(core->reservations[i]->projection.nodes, node, sizeof(struct freed_resources));
    capacity_update(core, node);
}

uint64_t lowest_gpus(uint64_t free_gpus, uint32_t count)
{
    uint64_t rest = free_gpus;
    for (; count > 0; count--)
        rest &= rest - 1;
    return free_gpus ^ rest;
}

uint64_t choose_gpus(const struct core_node *node, uint64_t free_gpus, uint32_t count)
{
    uint64_t sound = lowest_gpus(free_gpus & ~node->faulty_gpus, count);
    return sound | lowest_gpus(free_gpus & node->faulty_gpus, count - (uint32_t)__builtin_popcountll(sound));
}

/* The fullest that has room, so that whole GPUs stay whole; but a faulty one last. */
static uint64_t choose_shared_gpu(const struct core_node *node, uint32_t share)
{
    int best = 0, best_score = INT_MIN;
    for (int gpu = 0; gpu < __builtin_popcountll(node->gpus); gpu++) {
        int score = node->taken_shares[gpu] - (node->faulty_gpus >> gpu & 1 ? CORE_WHOLE_GPU : 0);
        if (node->taken_shares[gpu] + share <= CORE_WHOLE_GPU && score > best_score) {
            best = gpu;
            best_score = score;
        }
    }
    return UINT64_C(1) << best;
}

/* Takes the worker's resources, or with a `sign` of -1 gives them back. */
static void charge(struct core *core, const struct core_worker *worker, int sign)
{
    struct core_node *node = &core->nodes[worker->node];
    if (worker->seat) {
        worker->seat->free_cpus -= sign * worker_resources(worker).cpus;
        worker->seat->free_gpus ^= worker->gpus;
        return;
    }

    node->free_cpus -= sign * worker_resources(worker).cpus;
    node->free_memory -= sign * worker->job->demand.memory;
    node->free_gpus = (node->free_gpus & ~worker->gpus) | add_shares(node->taken_shares, worker, sign);
    limits_charge(core, worker, sign);
    for (size_t i = 0; i < CORE_RESERVATIONS; i++)
        if (core->reservations[i] && worker->serial > core->reservations[i]->since)
            projection_count(&core->reservations[i]->projection, core, worker, sign);
    capacity_update(core, worker->node);
}

struct core_worker *capacity_take(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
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

/* One that takes them again counts as placed now, and so as backfill to whoever has been waiting. */
void capacity_hold_cpus(struct core *core, struct core_worker *worker, bool holds)
{
    charge(core, worker, -1);
    worker->has_released_cpus = !holds;
    worker->serial = holds ? ++core->placements : worker->serial;
    charge(core, worker, 1);
}

void worker_free(struct core_worker *worker)
{
    free(worker->unreachable);
    free(worker);
}

void capacity_release(struct core *core, struct core_worker *worker)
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
    worker_free(worker);
}

/* Each node's mark becomes its count of the job's workers that stay, or 0 again. */
static void mark_nodes(struct core *core, const struct core_job *job, bool is_counting)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        uint32_t *mark = &core->nodes[job->workers[i]->node].mark;
        *mark = is_counting ? *mark + worker_stays(job->workers[i]) : 0;
    }
}

int64_t capacity_for(const struct core_job *job)
{
    enum strategy strategy = job->demand.strategy;
    int64_t capacity = histogram_capacity(&job->shape->free, strategy);
    for (size_t i = 0; strategy >= STRATEGY_STRICT_PACK && i < job->worker_count; i++) {
        int32_t slots = job->shape->nodes[job->workers[i]->node].free;
        if (worker_stays(job->workers[i]))
            capacity = strategy == STRATEGY_STRICT_PACK ? slots : capacity - (slots > 0);
    }
    return capacity;
}

/* A node that is only silent counts, as all are when the scheduler has just restarted. */
int64_t capacity_of_unmarked(const struct core *core, const struct core_job *job)
{
    struct slot_histogram histogram = {0};
    for (uint32_t index = 0; index < core->node_count; index++) {
        const struct core_node *node = &core->nodes[index];
        if (!node->mark && node->state != NODE_LOST && !node->drain && job->shape->nodes[index].has_labels)
            histogram_move(&histogram, 0, total_slots(job->shape, node));
    }
    return histogram_capacity(&histogram, job->demand.strategy);
}

/* Of the nodes that the job is on and that have a free slot, the one where it has fewest. */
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

/* Of the nodes that the job is not on, the one with the most free slots. */
static uint32_t choose_unused(const struct core *core, const struct shape *shape)
{
    for (int32_t slots = shape->free.most; slots > 0; slots--) {
        uint32_t node = shape->rings[slots];
        for (int32_t left = shape->free.counts[slots]; left > 0; left--, node = shape->nodes[node].next)
            if (core->nodes[node].mark == 0)
                return node;
    }
    return NO_NODE;
}

/* Best fit, which keeps large nodes for large gangs. If no node holds them all, the one that holds most. */
static uint32_t choose_best_fit(const struct shape *shape, int32_t wanted)
{
    while (wanted < shape->free.most && shape->free.counts[wanted] == 0)
        wanted++;
    return shape->rings[wanted < shape->free.most ? wanted : shape->free.most];
}

/* Rank 0 of a command that starts again goes where the lowest rank was that still has its node: a script may
 * keep state outside its folder. */
static uint32_t choose_former_node(const struct core_job *job, uint32_t count)
{
    int32_t needed = job->demand.strategy == STRATEGY_STRICT_PACK ? (int32_t)count : 1;
    for (size_t i = 0; job->worker_count == 0 && i < job->former_node_count; i++)
        if (job->shape->nodes[job->former_nodes[i]].free >= needed)
            return job->former_nodes[i];
    return NO_NODE;
}

void capacity_claim(struct core *core, struct core_job *job, uint32_t count)
{
    bool spreads = job->demand.strategy == STRATEGY_SPREAD || job->demand.strategy == STRATEGY_STRICT_SPREAD;
    mark_nodes(core, job, true);
    for (; count > 0; count--) {
        uint32_t node = choose_former_node(job, count);
        if (node == NO_NODE)
            node = spreads ? choose_unused(core, job->shape) : choose_used(core, job);
        if (node == NO_NODE)
            node = spreads ? choose_used(core, job) : choose_best_fit(job->shape, (int32_t)count);
        const struct core_node *chosen = &core->nodes[node];
        capacity_take(core, job, node,
                      job->demand.gpu_share ? choose_shared_gpu(chosen, job->demand.gpu_share)
                                            : choose_gpus(chosen, chosen->free_gpus, job->demand.gpus),
                      NULL);
        core->nodes[node].mark++;
    }
    mark_nodes(core, job, false);
}
