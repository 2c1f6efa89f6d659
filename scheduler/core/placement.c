#include "scheduler/core/placement.h"

#include "base/memory.h"

static int64_t seats(const struct core_node *node, const struct demand *demand)
{
    int64_t by_cpus = node->lost ? 0 : node->free_cpus / demand->cpus;
    int64_t by_gpus = demand->gpus ? __builtin_popcountll(node->free_gpus) / (int)demand->gpus : by_cpus;
    return by_gpus < by_cpus ? by_gpus : by_cpus;
}

static uint64_t take_gpus(struct core_node *node, uint32_t count)
{
    uint64_t before = node->free_gpus;
    for (; count > 0; count--)
        node->free_gpus &= node->free_gpus - 1; /* the lowest */
    return before ^ node->free_gpus;
}

/* The tightest node that seats them all, which keeps large nodes for large gangs; or else the roomiest. */
static uint32_t choose_node(const struct core *core, const struct demand *demand, int64_t wanted)
{
    uint32_t best = 0;
    for (uint32_t i = 1; i < core->node_count; i++) {
        int64_t here = seats(&core->nodes[i], demand), there = seats(&core->nodes[best], demand);
        if (there < wanted ? here > there : here >= wanted && here < there)
            best = i;
    }
    return best;
}

struct core_worker *placement_claim(struct core *core, const struct demand *demand)
{
    int64_t room = 0;
    for (size_t i = 0; i < core->node_count; i++)
        room += seats(&core->nodes[i], demand);
    if (room < demand->workers)
        return NULL;

    struct core_worker *workers = memory_new(demand->workers, sizeof *workers);
    for (uint32_t rank = 0; rank < demand->workers;) {
        uint32_t node = choose_node(core, demand, demand->workers - rank);
        for (; rank < demand->workers && seats(&core->nodes[node], demand) > 0; rank++) {
            workers[rank].node = node;
            workers[rank].gpus = take_gpus(&core->nodes[node], demand->gpus);
            core->nodes[node].free_cpus -= demand->cpus;
        }
    }
    return workers;
}

uint32_t placement_neighbours(const struct core_job *job, uint32_t worker)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < job->demand.workers; rank++)
        count += job->workers[rank].node == job->workers[worker].node;
    return count;
}
