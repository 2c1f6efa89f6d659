/* Stories told to the scheduler's core, on a simulated clock. */
#include "tests/unit/unit.h"

#include "scheduler/core/core.h"

struct simulation {
    struct core core;
    int64_t now;
    struct text trace;
};

static void describe(struct simulation *sim, const struct effect *effect)
{
    static const char *const calls[] = {"prepare", "listen", "train"};
    struct text *trace = &sim->trace;
    text_printf(trace, "%s", trace->length ? "; " : "");
    if (effect->kind == EFFECT_SPAWN)
        text_printf(trace, "spawn %u.%u on %s", effect->job, effect->worker,
                    sim->core.nodes[effect->node].name);
    else if (effect->kind == EFFECT_CALL || effect->kind == EFFECT_STOP)
        text_printf(trace, "%s %u.%u", effect->kind == EFFECT_STOP ? "stop" : calls[effect->call],
                    effect->job, effect->worker);
    else if (effect->kind == EFFECT_FORMED)
        text_printf(trace, "formed %u", effect->job);
    else if (effect->kind == EFFECT_DROP_NODE)
        text_printf(trace, "drop %s", sim->core.nodes[effect->node].name);
    else
        text_printf(trace, "%s %u", job_state_name(sim->core.jobs[effect->job].state), effect->job);
}

static void tell(struct simulation *sim, struct event event)
{
    event.now = sim->now;
    struct effects effects = core_step(&sim->core, &event);
    for (size_t i = 0; i < effects.count; i++)
        describe(sim, &effects.items[i]);
    free(effects.items);
}

#define assert_trace(sim, expected) \
    (assert_string_equal(text_string(&(sim)->trace), expected), text_truncate(&(sim)->trace, 0))

static void add_node(struct simulation *sim, const char *name, int64_t cpus)
{
    tell(sim, (struct event){EVENT_NODE_JOINED, .text = name, .cpus = cpus});
}

static void submit(struct simulation *sim, uint32_t workers)
{
    tell(sim, (struct event){EVENT_JOB_SUBMITTED, .demand = {workers, 1, 10000, 0}});
}

/* Of job 0. */
static void actor(struct simulation *sim, enum event_kind kind, uint32_t rank, enum status status,
                  const char *text)
{
    tell(sim, (struct event){kind, .worker = rank, .status = status, .text = text});
}

static void both(struct simulation *sim, enum event_kind kind)
{
    actor(sim, kind, 0, STATUS_OK, "");
    actor(sim, kind, 1, STATUS_OK, "");
}

/* Leaves job 0 training on nodes a and b. */
static struct simulation *training(void **state)
{
    struct simulation *sim = *state;
    add_node(sim, "a", 1);
    add_node(sim, "b", 1);
    submit(sim, 2);
    both(sim, EVENT_ACTOR_ATTACHED);
    both(sim, EVENT_ACTOR_REPLIED);
    both(sim, EVENT_ACTOR_REPLIED);
    assert_trace(sim, "spawn 0.0 on a; spawn 0.1 on b; prepare 0.0; prepare 0.1; listen 0.0; listen 0.1; "
                      "formed 0; train 0.0; train 0.1");
    return sim;
}

TEST(a_job_ends_only_when_its_processes_are_gone)
{
    struct simulation *sim = training(state);
    submit(sim, 1);
    actor(sim, EVENT_ACTOR_REPLIED, 1, STATUS_OK, "");
    assert_trace(sim, "");
    actor(sim, EVENT_ACTOR_REPLIED, 0, STATUS_OK, "");
    assert_trace(sim, "stop 0.0; stop 0.1");
    both(sim, EVENT_ACTOR_EXITED);
    assert_trace(sim, "spawn 1.0 on a; succeeded 0");
}

TEST(a_gang_waits_for_room_for_all_and_is_packed)
{
    struct simulation *sim = *state;
    submit(sim, 3);
    add_node(sim, "small", 1);
    assert_trace(sim, "");
    add_node(sim, "large", 2);
    assert_trace(sim, "spawn 0.0 on large; spawn 0.1 on large; spawn 0.2 on small");

    add_node(sim, "roomy", 8);
    add_node(sim, "snug", 2);
    submit(sim, 2);
    assert_trace(sim, "spawn 1.0 on snug; spawn 1.1 on snug");
}

TEST(a_death_is_the_cause_even_when_a_peer_complains_first)
{
    struct simulation *sim = training(state);
    actor(sim, EVENT_ACTOR_REPLIED, 0, STATUS_BROKEN, "lost rank 1");
    actor(sim, EVENT_ACTOR_EXITED, 1, STATUS_OK, "was killed");
    actor(sim, EVENT_ACTOR_EXITED, 0, STATUS_OK, "crashed on its way out");
    assert_trace(sim, "stop 0.0; stop 0.1; failed 0");
    assert_string_equal(sim->core.jobs[0].error, "rank 1 was killed");
}

TEST(a_cancelled_job_stays_cancelled)
{
    struct simulation *sim = training(state);
    submit(sim, 2);
    tell(sim, (struct event){EVENT_JOB_CANCELLED, .job = 1, .text = "unwanted"});
    assert_trace(sim, "cancelled 1");

    tell(sim, (struct event){EVENT_JOB_CANCELLED, .text = "Ctrl-C"});
    actor(sim, EVENT_ACTOR_REPLIED, 0, STATUS_BROKEN, "the job was stopped");
    both(sim, EVENT_ACTOR_EXITED);
    assert_trace(sim, "stop 0.0; stop 0.1; cancelled 0");
    assert_string_equal(sim->core.jobs[0].error, "Ctrl-C");
}

static void pass_time(struct simulation *sim, int64_t milliseconds, uint32_t nodes_heard,
                      uint32_t ranks_heard)
{
    sim->now += milliseconds;
    for (uint32_t node = 0; node < nodes_heard; node++)
        tell(sim, (struct event){EVENT_NODE_HEARD, .node = node});
    for (uint32_t rank = 0; rank < ranks_heard; rank++)
        actor(sim, EVENT_ACTOR_HEARD, rank, STATUS_OK, "");
    tell(sim, (struct event){.kind = EVENT_TICK});
}

TEST(silence_is_death_but_slowness_is_not)
{
    struct simulation *sim = training(state);
    for (int i = 0; i < 10; i++)
        pass_time(sim, 9000, 2, 2);
    pass_time(sim, 10000, 2, 1);
    assert_trace(sim, "");
    pass_time(sim, 1, 2, 1);
    assert_trace(sim, "stop 0.0; stop 0.1");
    assert_contains(sim->core.jobs[0].error, "rank 1 was silent for 10s");
}

TEST(a_silent_node_is_dropped_with_its_workers)
{
    struct simulation *sim = training(state);
    pass_time(sim, 10001, 1, 2);
    actor(sim, EVENT_ACTOR_EXITED, 0, STATUS_OK, "");
    submit(sim, 2);
    assert_trace(sim, "drop b; stop 0.0; failed 0");
    assert_contains(sim->core.jobs[0].error, "rank 1 was lost with node b");
}

enum { NODES = 4, CPUS = 3, GPUS = 2 };

static void check_invariants(const struct core *core)
{
    int64_t used[NODES] = {0};
    uint64_t taken[NODES] = {0};
    for (const struct core_job *job = core->jobs; job < core->jobs + core->job_count; job++) {
        uint32_t living = 0;
        for (uint32_t rank = 0; job->workers && rank < job->demand.workers; rank++) {
            const struct core_worker *worker = &job->workers[rank];
            if (worker->state == WORKER_GONE)
                continue;
            living++;
            used[worker->node]++;
            assert_int_equal(__builtin_popcountll(worker->gpus), job->demand.gpus);
            assert_int_equal(taken[worker->node] & worker->gpus, 0); /* a GPU has one actor */
            taken[worker->node] |= worker->gpus;
        }
        assert_int_equal(living > 0, job->state == JOB_RUNNING);
        assert_true(!job_has_ended(job) || (job->state == JOB_SUCCEEDED) == (job->error == NULL));
    }
    for (size_t node = 0; node < core->node_count; node++) {
        assert_in_range(used[node], 0, core->nodes[node].lost ? 0 : CPUS);
        assert_int_equal(core->nodes[node].free_cpus, CPUS - used[node]);
        assert_int_equal(core->nodes[node].free_gpus ^ taken[node], (1 << GPUS) - 1);
    }
}

static struct event random_event(struct dice *dice, const struct core *core)
{
    size_t roll = dice_below(dice, 1000);
    return (struct event){
        .kind = roll < 2     ? EVENT_NODE_LOST
                : roll < 12  ? EVENT_JOB_CANCELLED
                : roll < 50  ? EVENT_JOB_SUBMITTED
                : roll < 100 ? EVENT_TICK
                : roll < 200 ? EVENT_ACTOR_EXITED
                : roll < 500 ? EVENT_ACTOR_ATTACHED
                             : EVENT_ACTOR_REPLIED,
        .node = (uint32_t)dice_below(dice, NODES),
        .job = (uint32_t)(core->oldest_live + dice_below(dice, 3)),
        .worker = (uint32_t)dice_below(dice, 5),
        .text = dice_below(dice, 9) ? "" : "trouble",
        .status = dice_below(dice, 50) ? STATUS_OK : STATUS_BROKEN,
        .demand = {1 + (uint32_t)dice_below(dice, 5), 1, 10000, (uint32_t)dice_below(dice, 2)},
    };
}

TEST(no_history_overfills_a_node_or_ends_a_job_twice)
{
    struct simulation *sim = *state;
    size_t succeeded = 0;
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct dice dice = {.seed = seed};
        for (int node = 0; node < NODES; node++)
            tell(sim, (struct event){EVENT_NODE_JOINED, .text = "n", .cpus = CPUS, .gpus = GPUS});

        size_t endings = 0;
        for (int i = 0; i < 1000; i++) {
            struct event event = random_event(&dice, &sim->core);
            event.now = sim->now += (int64_t)dice_below(&dice, 25);
            struct effects effects = core_step(&sim->core, &event);
            for (size_t j = 0; j < effects.count; j++)
                endings += effects.items[j].kind == EFFECT_ENDED;
            free(effects.items);
            check_invariants(&sim->core);
        }

        for (size_t job = 0; job < sim->core.job_count; job++) {
            endings -= job_has_ended(&sim->core.jobs[job]);
            succeeded += sim->core.jobs[job].state == JOB_SUCCEEDED;
        }
        assert_int_equal(endings, 0);
        core_free(&sim->core);
    }
    assert_true(succeeded > 0);
}

static int set_up(void **state)
{
    *state = memory_new(1, sizeof(struct simulation));
    return 0;
}

static int tear_down(void **state)
{
    struct simulation *sim = *state;
    core_free(&sim->core);
    text_free(&sim->trace);
    free(sim);
    return 0;
}

#define STORY(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORY(a_job_ends_only_when_its_processes_are_gone),
        STORY(a_gang_waits_for_room_for_all_and_is_packed),
        STORY(a_death_is_the_cause_even_when_a_peer_complains_first),
        STORY(a_cancelled_job_stays_cancelled),
        STORY(silence_is_death_but_slowness_is_not),
        STORY(a_silent_node_is_dropped_with_its_workers),
        STORY(no_history_overfills_a_node_or_ends_a_job_twice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
