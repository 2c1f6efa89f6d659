/* Ten owners queue 10,000 jobs on a simulated clock, one owner after another, so that the order of age would
 * give the whole cluster to each in turn. Shares are compared over the time in which all have jobs waiting.
 */
#include "base/numbers.h"
#include "scheduler/core/core.h"
#include "tests/unit/unit.h"

#include <math.h>
#include <stdio.h>

enum { OWNERS = 10, JOBS_EACH = 1000, JOBS = OWNERS * JOBS_EACH, NODES = 16, GPUS = 8, CPUS = 64 };

/* With nothing running. The first owner finds the cluster empty, takes all of it, and then waits its turn. */
enum { LONGEST_WAIT_MINUTES = 24 * 60 };

/* What one owner submits. */
struct habit {
    uint32_t most_workers, gpus, gpu_share;
    int64_t mean_minutes;
    double weight;
};

struct account {
    double gpu_minutes; /* while all had jobs waiting, as is the next */
    int64_t longest_wait, idle_since;
    size_t started, running;
};

struct run {
    struct core core;
    const struct habit *habits;
    struct rng rng;
    int64_t minute;
    struct event *answers;
    size_t answer_count, ended;
    uint32_t running[JOBS];
    size_t running_count;
    int64_t ends_at[JOBS + 1];
    struct account accounts[OWNERS];
};

static void note_start(struct run *run, const struct core_job *job)
{
    int64_t mean = run->habits[job->demand.owner].mean_minutes;
    run->ends_at[job->id] = run->minute + 1 + (int64_t)rng_below(&run->rng, (size_t)(2 * mean - 1));
    run->running[run->running_count++] = job->id;
    run->accounts[job->demand.owner].started++;
    run->accounts[job->demand.owner].running++;
}

static void answer_later(struct run *run, enum event_kind kind, uint32_t job, uint32_t worker)
{
    *APPEND(run->answers, run->answer_count) = (struct event){kind, .job = job, .worker = worker, .text = ""};
}

static void step(struct run *run, struct event event)
{
    event.now = run->minute * 60000;
    struct effects effects = core_step(&run->core, &event);
    for (const struct effect *effect = effects.items; effect < effects.items + effects.count; effect++) {
        if (effect->kind == EFFECT_SPAWN)
            answer_later(run, EVENT_WORKER_STARTED, effect->job, effect->worker);
        if (effect->kind == EFFECT_SPAWN && effect->rank == 0)
            note_start(run, core_job(&run->core, effect->job));
        if (effect->kind == EFFECT_ENDED) {
            assert_int_equal(core_job(&run->core, effect->job)->state, JOB_SUCCEEDED);
            core_forget(&run->core, effect->job);
            run->ended++;
        }
    }
    effects_free(&effects);
}

static void settle(struct run *run)
{
    for (size_t i = 0; i < run->answer_count; i++)
        step(run, run->answers[i]);
    run->answer_count = 0;
}

static void submit_all(struct run *run)
{
    for (uint32_t id = 1; id <= JOBS; id++) {
        uint32_t owner = (id - 1) / JOBS_EACH;
        const struct habit *habit = &run->habits[owner];
        uint32_t workers = 1 + (uint32_t)rng_below(&run->rng, habit->most_workers);
        step(run,
             (struct event){EVENT_JOB_SUBMITTED, .job = id,
                            .demand = {KIND_COMMAND, workers, workers, .cpus = 1, .gpus = habit->gpus,
                                       .timeout_ms = 10000, .gpu_share = habit->gpu_share, .owner = owner}});
    }
}

static void tick(struct run *run)
{
    for (uint32_t node = 0; node < NODES; node++)
        step(run, (struct event){EVENT_NODE_HEARD, .node = node});
    step(run, (struct event){.kind = EVENT_TICK});
}

static void end_due_jobs(struct run *run)
{
    for (size_t i = run->running_count; i-- > 0;) {
        const struct core_job *job = core_job(&run->core, run->running[i]);
        if (run->ends_at[job->id] > run->minute)
            continue;

        run->running[i] = run->running[--run->running_count];
        run->accounts[job->demand.owner].running--;
        for (size_t worker = 0; worker < job->worker_count; worker++)
            answer_later(run, EVENT_WORKER_EXITED, job->id, job->workers[worker]->id);
    }
    settle(run);
}

/* It counts from the jobs, and not from what the core has charged. */
static void charge_minute(struct run *run)
{
    for (size_t i = 0; i < run->running_count; i++) {
        const struct core_job *job = core_job(&run->core, run->running[i]);
        double gpus = job->demand.gpu_share ? job->demand.gpu_share / 1000.0 : job->demand.gpus;
        run->accounts[job->demand.owner].gpu_minutes += gpus * (double)job->worker_count;
    }
    for (struct account *account = run->accounts; account < run->accounts + OWNERS; account++) {
        account->idle_since = account->running > 0 ? run->minute + 1 : account->idle_since;
        if (run->minute + 1 - account->idle_since > account->longest_wait)
            account->longest_wait = run->minute + 1 - account->idle_since;
    }
}

static bool all_have_jobs_waiting(const struct run *run)
{
    for (size_t owner = 0; owner < OWNERS; owner++)
        if (run->accounts[owner].started == JOBS_EACH)
            return false;
    return true;
}

static void check_shares(const struct run *run, int64_t minutes)
{
    double used = 0, weights = 0, worst = 0;
    for (size_t owner = 0; owner < OWNERS; owner++) {
        used += run->accounts[owner].gpu_minutes;
        weights += run->habits[owner].weight;
    }

    int64_t waited = 0;
    for (size_t owner = 0; owner < OWNERS; owner++) {
        double fair = used * run->habits[owner].weight / weights;
        worst = fmax(worst, fabs(run->accounts[owner].gpu_minutes / fair - 1));
        waited = run->accounts[owner].longest_wait > waited ? run->accounts[owner].longest_wait : waited;
    }
    double busy = used / (double)(minutes * NODES * GPUS);
    print_message(
        "over %.1f h: shares within %.1f%%, GPUs %.1f%% busy, no owner without any for over %lld min\n",
        (double)minutes / 60, 100 * worst, 100 * busy, (long long)waited);
    assert_true(worst < 0.1 && waited < LONGEST_WAIT_MINUTES);
    assert_true(busy > 0.75); /* an idle cluster would be fair too */
}

static void play(const struct habit *habits)
{
    struct run *run = memory_new(1, sizeof *run);
    run->habits = habits;
    run->rng.seed = 20;
    for (uint32_t owner = 0; owner < OWNERS; owner++)
        step(run, (struct event){EVENT_OWNER_LIMITED, .owner = owner,
                                 .limits = {CORE_NO_LIMIT, CORE_NO_LIMIT, habits[owner].weight}});
    for (uint32_t node = 0; node < NODES; node++)
        step(run,
             (struct event){EVENT_NODE_JOINED, .node = node, .gpus = GPUS, .text = "node", .cpus = CPUS});
    submit_all(run);
    settle(run);

    int64_t contended = 0;
    for (; run->ended < JOBS; run->minute++) {
        tick(run);
        end_due_jobs(run);
        assert_true(run->running_count > 0 || run->ended == JOBS);
        if (all_have_jobs_waiting(run)) {
            charge_minute(run);
            contended++;
        }
    }
    check_shares(run, contended);
    core_free(&run->core);
    free(run->answers);
    free(run);
}

TEST(owners_with_the_same_habits_get_the_same)
{
    struct habit habits[OWNERS];
    for (size_t i = 0; i < OWNERS; i++)
        habits[i] = (struct habit){4, 1, .mean_minutes = 30, .weight = 1};
    play(habits);
}

TEST(neither_the_size_of_jobs_nor_their_length_buys_more)
{
    static const struct habit habits[OWNERS] = {
        {1, 1, 0, 120, 1}, {1, 1, 0, 60, 1},  {4, 1, 0, 30, 1}, {16, 1, 0, 10, 1},   {32, 1, 0, 60, 1},
        {2, 4, 0, 20, 1},  {4, 8, 0, 120, 1}, {1, 8, 0, 10, 1}, {8, 1, 250, 120, 1}, {2, 2, 0, 240, 1},
    };
    play(habits);
}

TEST(shares_follow_weights)
{
    struct habit habits[OWNERS];
    for (size_t i = 0; i < OWNERS; i++)
        habits[i] = (struct habit){4, 1, .mean_minutes = 60, .weight = (double)(1 + i % 3)};
    play(habits);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(owners_with_the_same_habits_get_the_same),
        cmocka_unit_test(neither_the_size_of_jobs_nor_their_length_buys_more),
        cmocka_unit_test(shares_follow_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
