/* Keeping work off nodes that fail, with a back-off that doubles each time. One job avoids a node on which
 * its own workers have failed, since a file that it lacks there may matter to no other. All jobs avoid a node
 * on which several in a row have failed. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>

enum {
    MAX_BACK_OFF_MS = 600000,
    COMMAND_BACK_OFF_MS = 60000, /* at first, since to try a node again a command must restart */
    HEALTHY_MS = 300000,         /* without a failure, after which a node's earlier ones no longer count */

    /* For avoidance by all. Jobs that are wrong fail anywhere, so they must not be able to empty the cluster.
     */
    JOBS_IN_A_ROW = 3,
    FIRST_BACK_OFF_MS = 30000,
    NODES_PER_AVOIDED = 4,
};

static void record_failure(struct failure_record *record, int64_t now, char *cause)
{
    free(record->cause);
    record->cause = cause;
    record->failed_at = now;
}

static void back_off(struct failure_record *record, int64_t now, int64_t first_ms)
{
    int64_t next_ms =
        record->back_offs++ > 0 && 2 * record->back_off_ms > first_ms ? 2 * record->back_off_ms : first_ms;
    record->back_off_ms = next_ms < MAX_BACK_OFF_MS ? next_ms : MAX_BACK_OFF_MS;
    record->avoided_until = now + record->back_off_ms;
}

static void announce(struct step *step, uint32_t job, uint32_t node, const struct failure_record *record)
{
    *emit(step, EFFECT_AVOID, NULL) = (struct effect){EFFECT_AVOID, node, job, .number = record->back_off_ms};
}

/* By all jobs */

void avoidance_begin_for_all(struct step *step, uint32_t node, char *cause)
{
    struct failure_record *record = &step->core->nodes[node].record;
    step->core->nodes[node].failed_array = 0;
    record_failure(record, step->now, cause);
    if (record->avoided_until)
        return;

    back_off(record, step->now, FIRST_BACK_OFF_MS);
    capacity_update(step->core, node);
    announce(step, 0, node, record);
}

static bool may_avoid_another(const struct core *core)
{
    size_t usable = 0, avoided = 0;
    for (size_t i = 0; i < core->node_count; i++) {
        usable += core->nodes[i].state == NODE_UP && !core->nodes[i].drain;
        avoided += core->nodes[i].record.avoided_until > 0;
    }
    return usable > 1 && (avoided == 0 || (avoided + 1) * NODES_PER_AVOIDED <= usable);
}

void avoidance_note_success(struct core_node *node)
{
    node->record.failures = node->record.back_offs = 0;
}

static void end_for_all(struct core *core, uint32_t node)
{
    core->nodes[node].record.avoided_until = 0;
    capacity_update(core, node);
}

/* An array that fails on two nodes is wrong itself. If it has, this forgives the others, and returns true. */
static bool forgive_for_array(struct core *core, uint32_t node, uint32_t array)
{
    bool fails_elsewhere = false;
    for (uint32_t other = 0; array && other < core->node_count; other++) {
        if (other != node && core->nodes[other].failed_array == array) {
            avoidance_note_success(&core->nodes[other]);
            end_for_all(core, other);
            fails_elsewhere = true;
        }
    }
    return fails_elsewhere;
}

static void count_failed_job(struct step *step, const struct core_worker *worker, const char *cause)
{
    struct failure_record *record = &step->core->nodes[worker->node].record;
    if (step->now - record->failed_at > record->back_off_ms + HEALTHY_MS)
        record->failures = record->back_offs = 0;
    record->failed_at = step->now;
    if (!forgive_for_array(step->core, worker->node, worker->job->demand.array) &&
        ++record->failures >= JOBS_IN_A_ROW && may_avoid_another(step->core))
        avoidance_begin_for_all(step, worker->node,
                                string_format("%u jobs in a row have failed here; in job %u, %s",
                                              record->failures, worker->job->id, cause));
    step->core->nodes[worker->node].failed_array = worker->job->demand.array;
}

/* By one job */

/* A job waits in the queue of its shape, and is put back when it is reconciled. */
static void update_shape(struct step *step, struct core_job *job)
{
    struct shape *earlier = job->shape;
    if (job->queue)
        queue_remove(step->core, job);
    job->shape = shape_acquire(step->core, job);
    job->demand.labels = job->shape->labels;
    shape_release(step->core, earlier);
    step->core->needs_pass = true;
    job_touch(step, job);
}

/* Workers that were there together have failed once. */
struct suspect *avoidance_note_failure(struct step *step, const struct core_worker *worker, const char *cause)
{
    struct core_job *job = worker->job;
    struct suspect *suspect = core_suspect(job, worker->node);
    if (!suspect) {
        suspect = APPEND(job->suspects, job->suspect_count);
        suspect->node = worker->node;
    }

    if (suspect->record.failures == 0 && !job->demand.spares_nodes)
        count_failed_job(step, worker, cause);
    if (worker->serial > suspect->placements || suspect->record.failures == 0) {
        suspect->record.failures++;
        suspect->placements = step->core->placements;
    }
    record_failure(&suspect->record, step->now, string_copy(cause));
    job_touch(step, job);
    return suspect;
}

void avoidance_begin(struct step *step, struct core_job *job, struct suspect *suspect, int64_t first_ms)
{
    if (suspect->record.avoided_until)
        return;
    back_off(&suspect->record, step->now, job->demand.kind == KIND_COMMAND ? COMMAND_BACK_OFF_MS : first_ms);
    update_shape(step, job);
    announce(step, job->id, suspect->node, &suspect->record);
}

/* The time that its workers took to stop must not use up the back-off. */
void avoidance_renew(struct step *step, struct core_job *job)
{
    for (size_t i = 0; i < job->suspect_count; i++)
        if (job->suspects[i].record.avoided_until)
            job->suspects[i].record.avoided_until = step->now + job->suspects[i].record.back_off_ms;
}

void avoidance_end(struct step *step, struct core_job *job, struct suspect *suspect)
{
    suspect->record.avoided_until = 0;
    update_shape(step, job);
}

void suspect_forget_error(struct suspect *suspect)
{
    free(suspect->error);
    suspect->error = NULL;
}

bool job_is_suspicious(const struct core_job *job)
{
    for (size_t i = 0; i < job->suspect_count; i++)
        if (job->suspects[i].record.failures > 0)
            return true;
    return false;
}

/* Ending */

void avoidance_clear(struct step *step, uint32_t node)
{
    struct core *core = step->core;
    core->nodes[node].faulty_gpus = 0;
    avoidance_note_success(&core->nodes[node]);
    end_for_all(core, node);
    for (size_t i = 0; i < core->job_count; i++) {
        struct suspect *suspect = core->jobs[i] ? core_suspect(core->jobs[i], node) : NULL;
        if (!suspect || job_has_ended(core->jobs[i]))
            continue;

        suspect_forget_error(suspect);
        suspect->record.failures = suspect->record.back_offs = 0;
        avoidance_end(step, core->jobs[i], suspect);
    }
}

/* Whether it would have too few workers even if nothing else ran, but for the nodes that are avoided. */
static bool needs_avoided_nodes(const struct core *core, const struct core_job *job)
{
    uint32_t needed = job->demand.min_workers;
    return !job->is_stopping && job_count_staying(job) < needed &&
           histogram_capacity(&job->shape->total, job->demand.strategy) < needed &&
           capacity_of_unmarked(core, job) >= needed;
}

static bool has_proved_healthy(const struct step *step, const struct core_job *job,
                               const struct suspect *suspect)
{
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *worker = job->workers[i];
        if (worker->node == suspect->node && worker->serial > suspect->placements && worker_stays(worker) &&
            step->now - worker->placed_at > HEALTHY_MS)
            return true;
    }
    return false;
}

/* After an error, an early retry would only meet the same one. */
static void tick_job(struct step *step, struct core_job *job)
{
    for (size_t i = 0; !job->is_stopping && i < job->suspect_count; i++) {
        struct suspect *suspect = &job->suspects[i];
        struct failure_record *record = &suspect->record;
        if (record->avoided_until && (step->now >= record->avoided_until ||
                                      (!suspect->error && needs_avoided_nodes(step->core, job)))) {
            avoidance_end(step, job, suspect);
        } else if (!record->avoided_until && record->failures > 0 && has_proved_healthy(step, job, suspect)) {
            record->failures = record->back_offs = 0;
            if (!suspect->was_main) /* whose work that node has not done since */
                suspect_forget_error(suspect);
            job_touch(step, job);
        }
    }
}

static bool any_job_needs_avoided_nodes(const struct core *core)
{
    for (size_t i = 0; i < core->queue_count; i++)
        if (needs_avoided_nodes(core, core->queues[i]->first))
            return true;
    for (size_t i = 0; i < core->below_target.count; i++)
        if (needs_avoided_nodes(core, core->below_target.items[i]))
            return true;
    return false;
}

void avoidance_tick(struct step *step)
{
    struct core *core = step->core;
    for (size_t i = 0; i < core->suspicious.count; i++)
        tick_job(step, core->suspicious.items[i]);
    for (uint32_t node = 0; node < core->node_count; node++) {
        int64_t until = core->nodes[node].record.avoided_until;
        if (until && (step->now >= until || any_job_needs_avoided_nodes(core)))
            end_for_all(core, node);
    }
}
