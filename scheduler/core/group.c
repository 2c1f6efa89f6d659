/* A placement group holds seats, and its actors sit in them. */
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

void group_add(struct core *core, struct core_job *actor)
{
    struct core_job **link = &core_job(core, actor->demand.group)->actors;
    while (*link)
        link = &(*link)->after;
    *link = actor;
}

void group_remove(struct core *core, struct core_job *actor)
{
    struct core_job **link = &core_job(core, actor->demand.group)->actors;
    while (*link != actor)
        link = &(*link)->after;
    *link = actor->after;
    actor->after = NULL;
}

static bool has_room(const struct core *core, const struct core_worker *seat, const struct demand *demand)
{
    return worker_stays(seat) && core->nodes[seat->node].state == NODE_UP &&
           (!demand->seat || demand->seat == seat->rank + 1) && seat->free_cpus >= demand->cpus &&
           __builtin_popcountll(seat->free_gpus) >= (int)demand->gpus;
}

int64_t group_count_room(const struct core *core, const struct demand *demand)
{
    const struct core_job *group = core_job(core, demand->group);
    int64_t seats = 0;
    for (size_t i = 0; i < group->worker_count; i++)
        seats += has_room(core, group->workers[i], demand);
    return seats;
}

/* The one with the fewest actors, so that they follow the group's strategy even if they need nothing. */
static struct core_worker *find_seat(const struct core *core, const struct core_job *group,
                                     const struct demand *demand)
{
    struct core_worker *best = NULL;
    size_t fewest = SIZE_MAX;
    for (size_t i = 0; i < group->worker_count; i++) {
        struct core_worker *seat = group->workers[i];
        if (!has_room(core, seat, demand))
            continue;

        size_t count = 0;
        for (const struct core_worker *other = core->nodes[seat->node].workers; other; other = other->next)
            count += other->seat == seat;
        if (count < fewest) {
            fewest = count;
            best = seat;
        }
    }
    return best;
}

void group_seat_actors(struct step *step, struct core_job *group)
{
    for (struct core_job *actor = group->actors; actor; actor = actor->after) {
        bool waits = actor->state == JOB_QUEUED && !actor->is_stopping && !actor->demand.is_held;
        struct core_worker *seat = waits ? find_seat(step->core, group, &actor->demand) : NULL;
        if (seat) {
            capacity_take(step->core, actor, seat->node,
                          choose_gpus(&step->core->nodes[seat->node], seat->free_gpus, actor->demand.gpus),
                          seat);
            job_launch(step, actor, 0);
        }
    }
}
