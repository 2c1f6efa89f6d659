/* The order between owners: of jobs with equal priority, that of the owner who has used least goes first.
 *
 * An owner's share is its dominant one: the largest of its parts of the cluster's CPUs, GPUs and memory.
 * Usage is that share over time, and fades. */
#include "base/memory.h"
#include "scheduler/core/step.h"

#include <math.h>

static const double half_life_seconds = 12 * 3600;

/* What an owner holds is charged this far ahead. Otherwise all the room that is free at one moment would go
 * to one owner. It is short beside the half-life, since it counts against those whose jobs are running. */
static const double advance_seconds = 15 * 60;

struct core_owner *core_owner(struct core *core, uint32_t owner)
{
    while (core->owner_count <= owner)
        APPEND(core->owners, core->owner_count)->limits =
            (struct owner_limits){CORE_NO_LIMIT, CORE_NO_LIMIT, .weight = 1};
    return &core->owners[owner];
}

static double part(double held, double total)
{
    return total > 0 ? fmin(1, held / total) : 0;
}

static double dominant_share(const struct core *core, const struct core_owner *owner)
{
    const struct resources *held = &owner->held, *total = &core->total;
    return fmax(part(held->cpus, total->cpus), fmax(part((double)held->gpu_shares, (double)total->gpu_shares),
                                                    part((double)held->memory, (double)total->memory)));
}

double core_recent_share(const struct core_owner *owner)
{
    return owner->recent_usage * M_LN2 / half_life_seconds;
}

void fair_share_update(const struct core *core, struct core_owner *owner)
{
    owner->load =
        (owner->recent_usage + advance_seconds * dominant_share(core, owner)) / owner->limits.weight;
}

void fair_share_account(struct core *core, int64_t now)
{
    if (now <= core->accounted_at)
        return;

    double kept = exp2((double)(core->accounted_at - now) / 1e3 / half_life_seconds);
    core->accounted_at = now;
    for (size_t i = 0; i < core->owner_count; i++) {
        struct core_owner *owner = &core->owners[i];
        double if_for_ever = dominant_share(core, owner) * half_life_seconds / M_LN2;
        owner->recent_usage = kept * owner->recent_usage + (1 - kept) * if_for_ever;
        fair_share_update(core, owner);
    }
}

void fair_share_count_node(struct core *core, const struct core_node *node, int sign)
{
    core->total.cpus += (double)(sign * node->cpus);
    core->total.gpu_shares += (int64_t)sign * __builtin_popcountll(node->gpus) * CORE_WHOLE_GPU;
    core->total.memory += sign * node->memory;
}

bool job_outranks(const struct core *core, const struct core_job *a, const struct core_job *b)
{
    double left = core->owners[a->demand.owner].load, right = core->owners[b->demand.owner].load;
    if (a->demand.priority != b->demand.priority)
        return a->demand.priority > b->demand.priority;
    return left != right ? left < right : a->id < b->id;
}
