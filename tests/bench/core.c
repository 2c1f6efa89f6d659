/* Times the scheduler's core on a simulated clock, at a tenth of the load and at all of it: 2,000 nodes,
 * 40,000 actors and 10,000 queued jobs. Nodes are then lost and replaced, and everything runs to its end. */
#include "scheduler/core/core.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"

#include <stdio.h>
#include <stdlib.h>

enum { NODES = 2000, ACTORS = 40000, JOBS = 10000, CPUS = ACTORS / NODES, EVENTS_PER_TICK = 1000 };

struct load {
    struct core core;
    int64_t now, *times;
    size_t time_count, ended;
    struct event *answers;
    size_t answer_count, answered;
};

static void expect(struct load *load, enum event_kind kind, const struct effect *effect)
{
    *APPEND(load->answers, load->answer_count) =
        (struct event){kind, .job = effect->job, .worker = effect->worker, .text = "", .call = CALL_PREPARE};
}

/* A command's rank ends as soon as it has started. */
static void step(struct load *load, struct event event)
{
    event.now = load->now;
    int64_t start = clock_nanoseconds();
    struct effects effects = core_step(&load->core, &event);
    int64_t spent = clock_nanoseconds() - start;
    *APPEND(load->times, load->time_count) = spent;

    for (size_t i = 0; i < effects.count; i++) {
        const struct effect *effect = &effects.items[i];
        bool is_command =
            effect->kind == EFFECT_SPAWN && core_job(&load->core, effect->job)->demand.kind == KIND_COMMAND;
        if (effect->kind == EFFECT_SPAWN)
            expect(load, is_command ? EVENT_WORKER_STARTED : EVENT_WORKER_CONNECTED, effect);
        if (effect->kind == EFFECT_STOP || is_command)
            expect(load, EVENT_WORKER_EXITED, effect);
        if (effect->kind == EFFECT_CALL)
            expect(load, EVENT_WORKER_REPLIED, effect);
    }
    for (size_t i = 0; i < effects.count; i++) {
        load->ended += effects.items[i].kind == EFFECT_ENDED;
        if (effects.items[i].kind == EFFECT_ENDED)
            core_forget(&load->core, effects.items[i].job);
    }
    effects_free(&effects);
}

/* There are as many ticks at either load, so a tick's cost, which grows with the nodes, counts in the total.
 */
static void play_event(struct load *load, struct event event, size_t divisor)
{
    for (step(load, event); load->answered < load->answer_count;)
        step(load, load->answers[load->answered++]);
    if (event.job % (EVENTS_PER_TICK / divisor) != 1)
        return;

    load->now += 1000;
    for (uint32_t node = 0; node < load->core.node_count; node++)
        step(load, (struct event){EVENT_NODE_HEARD, .node = node});
    step(load, (struct event){.kind = EVENT_TICK});
}

static int ascending(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static struct demand any_gang(uint32_t id)
{
    uint64_t bits = random_bits(1, id);
    uint32_t size = 1U << bits % 5;
    return (struct demand){KIND_COMMAND,
                           size,
                           size,
                           1,
                           (bits >> 8) % 2,
                           (enum strategy)((bits >> 16) % 2),
                           .priority = (int64_t)((bits >> 24) % 3) - 3,
                           .timeout_ms = 10000};
}

static bool run(size_t divisor)
{
    struct load load = {0};
    uint32_t actors = ACTORS / divisor, all = (ACTORS + JOBS) / divisor;
    struct event joined = {EVENT_NODE_JOINED, .gpus = 8, .text = "node", .cpus = CPUS};
    for (; joined.node < NODES / divisor; joined.node++)
        play_event(&load, joined, divisor);
    struct demand actor = {KIND_ACTOR, 1, 1, 1, .timeout_ms = 10000, .max_restarts = 100};
    for (uint32_t id = 1; id <= all; id++)
        play_event(
            &load,
            (struct event){EVENT_JOB_SUBMITTED, .job = id, .demand = id <= actors ? actor : any_gang(id)},
            divisor);
    bool was_held = load.ended == 0;

    for (joined.node = 0; joined.node < NODES / divisor; joined.node += 20) {
        play_event(&load, (struct event){EVENT_NODE_LOST, .node = joined.node}, divisor);
        play_event(&load, joined, divisor);
    }
    for (uint32_t id = 1; id <= actors; id++)
        play_event(&load, (struct event){EVENT_JOB_CANCELLED, .job = id, .text = "done"}, divisor);

    int64_t total = 0;
    for (size_t i = 0; i < load.time_count; i++)
        total += load.times[i];
    qsort(load.times, load.time_count, sizeof *load.times, ascending);
    size_t percentile = load.time_count * 99 / 100;
    printf("%zu nodes, %u actors, %u queued jobs: %zu events in %.3f s; p99 %.4f ms, longest %.2f ms\n",
           NODES / divisor, actors, all - actors, load.time_count, (double)total / 1e9,
           (double)load.times[percentile] / 1e6, (double)load.times[load.time_count - 1] / 1e6);

    core_free(&load.core);
    free(load.times);
    free(load.answers);
    return was_held && load.ended == all;
}

int main(void)
{
    if (run(10) && run(1))
        return 0;
    fputs("some jobs ran too early, or never\n", stderr);
    return 1;
}
