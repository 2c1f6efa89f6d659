#include "tests/unit/simulation.h"

static void check_gpus(const struct core_node *node)
{
    for (int gpu = 0; gpu < __builtin_popcountll(node->gpus); gpu++) {
        int64_t shares = 0, seated = 0;
        for (const struct core_worker *worker = node->workers; worker; worker = worker->next) {
            uint32_t share = worker->job->demand.gpu_share ? worker->job->demand.gpu_share : CORE_WHOLE_GPU;
            *(worker->seat ? &seated : &shares) += worker->gpus >> gpu & 1 ? share : 0;
        }
        assert_true(shares <= CORE_WHOLE_GPU && seated <= shares && shares == node->taken_shares[gpu]);
        assert_int_equal(node->free_gpus >> gpu & 1, shares == 0);
    }
}

static void check_node(const struct core *core, uint32_t index)
{
    const struct core_node *node = &core->nodes[index];
    double cpus = 0;
    int64_t memory = 0;
    for (const struct core_worker *worker = node->workers; worker; worker = worker->next) {
        assert_int_equal(worker->node, index);
        assert_int_equal(__builtin_popcountll(worker->gpus & node->gpus), worker->job->demand.gpus);
        assert_true(worker->free_cpus >= 0 &&
                    (!worker->seat || (worker->seat->gpus & worker->gpus) == worker->gpus));
        assert_true(!*worker->job->demand.labels || strstr(node->labels, worker->job->demand.labels));
        cpus += worker->seat ? 0 : worker_resources(worker).cpus;
        memory += worker->job->demand.memory;
    }
    assert_true(cpus <= (double)node->cpus && cpus + node->free_cpus == (double)node->cpus);
    assert_true(memory <= node->memory && memory + node->free_memory == node->memory);
    assert_true(node->state != NODE_LOST || !node->workers);
    check_gpus(node);
}

static void check_job(const struct core_job *job, bool was_queued)
{
    size_t staying = 0;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *one = job->workers[i];
        staying += worker_stays(one);
        for (size_t j = 0; j < i; j++) {
            const struct core_worker *other = job->workers[j];
            bool both_stay = worker_stays(one) && worker_stays(other);
            assert_int_not_equal(one->id, other->id);
            assert_false(both_stay &&
                         job->demand.strategy ==
                             (one->node == other->node ? STRATEGY_STRICT_SPREAD : STRATEGY_STRICT_PACK));
        }
    }
    assert_true(staying <= job->demand.max_workers);
    assert_true(job->state == JOB_RUNNING || job->worker_count == 0);
    assert_true(!was_queued || job->is_stopping || job->state != JOB_RUNNING ||
                job->worker_count >= job->demand.min_workers);
}

static void expect(struct simulation *sim, struct event answer, const struct effect *effect)
{
    answer.job = effect->job;
    answer.worker = effect->worker;
    answer.text = "";
    *APPEND(sim->answers, sim->answer_count) = answer;
}

static void trace_group(struct simulation *sim, const struct core_job *job)
{
    text_printf(&sim->trace, "form %u g%u on", job->id, (unsigned)job->generation);
    for (uint32_t rank = 0; rank < job->world_size + job->leavers; rank++)
        for (size_t i = 0; i < job->worker_count; i++)
            if (job->workers[i]->is_member && job->workers[i]->rank == rank)
                text_printf(&sim->trace, " %s%s", rank < job->world_size ? "" : "-",
                            sim->core.nodes[job->workers[i]->node].name);
    text_printf(&sim->trace, "; ");
}

static void carry_out(struct simulation *sim, const struct effect *effect)
{
    const struct core_job *job = core_job(&sim->core, effect->job);
    const struct core_worker *worker = core_worker(job, effect->worker);
    if (effect->kind == EFFECT_SPAWN && worker && job->demand.has_programs) {
        expect(sim, (struct event){.kind = EVENT_WORKER_STARTED}, effect); /* a test has it attach */
        text_printf(&sim->trace, "start %u on %s; ", job->id, sim->core.nodes[effect->node].name);
    } else if (effect->kind == EFFECT_SPAWN && worker) {
        expect(sim,
               (struct event){.kind = job->demand.kind == KIND_COMMAND ? EVENT_WORKER_STARTED
                                                                       : EVENT_WORKER_CONNECTED},
               effect);
        if (job->demand.kind != KIND_TRAINING)
            text_printf(&sim->trace, "start %u on %s; ", job->id, sim->core.nodes[effect->node].name);
    } else if (effect->kind == EFFECT_AVOID) {
        text_printf(&sim->trace, "%u avoids %s for %gs; ", effect->job, sim->core.nodes[effect->node].name,
                    (double)effect->number / 1e3);
    } else if (effect->kind == EFFECT_STOP) {
        expect(sim, (struct event){.kind = EVENT_WORKER_EXITED}, effect);
    } else if (effect->kind == EFFECT_CALL && effect->call != CALL_TRAIN) {
        expect(sim, (struct event){EVENT_WORKER_REPLIED, .call = effect->call, .generation = job->generation},
               effect);
    } else if (effect->kind == EFFECT_CALL && worker && worker->rank == 0) {
        expect(sim, (struct event){EVENT_JOB_FORMED, .generation = job->generation}, effect);
        trace_group(sim, job);
    } else if (effect->kind == EFFECT_ENDED) {
        assert_int_equal(sim->endings[job->id - 1], JOB_QUEUED);
        sim->endings[job->id - 1] = job->state;
        text_printf(&sim->trace, "%u %s; ", job->id, job_state_name(job->state));
        text_truncate(&sim->last_error, 0);
        text_printf(&sim->last_error, "%s", job->error ? job->error : "");
    }
}

void simulate(struct simulation *sim, struct event event)
{
    bool *were_queued = memory_new(sim->jobs + 1, sizeof *were_queued);
    for (uint32_t id = 1; id <= sim->jobs; id++)
        were_queued[id] = !core_job(&sim->core, id) || core_job(&sim->core, id)->state == JOB_QUEUED;

    event.now = sim->now;
    struct effects effects = core_step(&sim->core, &event);
    for (size_t i = 0; i < effects.count; i++)
        carry_out(sim, &effects.items[i]);
    for (size_t i = 0; i < effects.count; i++)
        if (effects.items[i].kind == EFFECT_ENDED)
            core_forget(&sim->core, effects.items[i].job);
    effects_free(&effects);

    for (uint32_t node = 0; node < sim->core.node_count; node++)
        check_node(&sim->core, node);
    for (uint32_t id = 1; id <= sim->jobs; id++)
        if (core_job(&sim->core, id))
            check_job(core_job(&sim->core, id), were_queued[id]);
    free(were_queued);
}

void simulation_answer(struct simulation *sim, size_t index)
{
    size_t first = 0;
    while (sim->answers[first].job != sim->answers[index].job ||
           sim->answers[first].worker != sim->answers[index].worker)
        first++;

    struct event answer = sim->answers[first];
    memmove(sim->answers + first, sim->answers + first + 1, (--sim->answer_count - first) * sizeof answer);
    simulate(sim, answer);
}

void simulation_settle(struct simulation *sim)
{
    for (size_t answers = 0; sim->answer_count > 0; answers++) {
        assert_true(answers < 100000);
        simulation_answer(sim, 0);
    }
}

void simulation_pass_time(struct simulation *sim, int64_t milliseconds, uint32_t silent_node)
{
    for (int64_t end = sim->now + milliseconds; sim->now < end;) {
        sim->now += 500;
        for (uint32_t node = 0; node < sim->core.node_count; node++) {
            if (node == silent_node || sim->core.nodes[node].state >= NODE_DISCONNECTED)
                continue;
            simulate(sim, (struct event){EVENT_NODE_HEARD, .node = node});
            for (const struct core_worker *worker = sim->core.nodes[node].workers; worker;
                 worker = worker->next)
                simulate(sim,
                         (struct event){EVENT_WORKER_HEARD, .job = worker->job->id, .worker = worker->id});
        }
        simulate(sim, (struct event){.kind = EVENT_TICK});
    }
}

uint32_t simulation_add_node(struct simulation *sim, int64_t cpus, uint32_t gpus, const char *labels)
{
    uint32_t node = (uint32_t)sim->core.node_count;
    simulate(sim, (struct event){EVENT_NODE_JOINED, .node = node, .gpus = gpus,
                                 .text = (char[]){(char)('a' + node), '\0'}, .labels = labels, .cpus = cpus,
                                 .memory = SIMULATED_MEMORY});
    return node;
}

uint32_t simulation_submit(struct simulation *sim, struct demand demand)
{
    demand.min_workers += !demand.min_workers;
    demand.max_workers = demand.max_workers ? demand.max_workers : demand.min_workers;
    demand.cpus += demand.cpus == 0;
    demand.timeout_ms = 10000;
    demand.stop_timeout_ms = 30000;
    *APPEND(sim->endings, sim->jobs) = JOB_QUEUED;
    simulate(sim, (struct event){EVENT_JOB_SUBMITTED, .job = sim->jobs, .demand = demand});
    return sim->jobs;
}

void simulation_finish(struct simulation *sim, uint32_t id)
{
    const struct core_job *job = core_job(&sim->core, id);
    for (size_t i = 0; job && i < job->worker_count; i++) {
        struct effect about = {.job = id, .worker = job->workers[i]->id};
        if (job->demand.kind == KIND_COMMAND && job->workers[i]->state == WORKER_STARTED)
            expect(sim, (struct event){.kind = EVENT_WORKER_EXITED}, &about);
        else if (job->demand.kind == KIND_TRAINING && job->phase == GROUP_TRAINING &&
                 job->workers[i]->is_member)
            expect(sim,
                   (struct event){EVENT_WORKER_REPLIED, .call = CALL_TRAIN, .generation = job->generation},
                   &about);
    }
}

void simulation_free(struct simulation *sim)
{
    core_free(&sim->core);
    text_free(&sim->trace);
    text_free(&sim->last_error);
    free(sim->answers);
    free(sim->endings);
}
