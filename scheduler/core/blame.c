/* Whether a failure is a node's or the job's. No worker can tell, so the work is tried on another node, and a
 * failure that follows it there is the job's. So is any failure on a node that the job cannot do without. */
#include "base/memory.h"
#include "scheduler/core/capacity.h"
#include "scheduler/core/step.h"

#include <stdlib.h>
#include <string.h>

enum {
    NEWCOMER_STEPS = 10,
    CRASHES_IN_A_ROW = 3,
    CRASH_BACK_OFF_MS = 1000,
};

char *cause_with_node(const struct core *core, const struct core_worker *worker, char *cause)
{
    const struct core_node *node = &core->nodes[worker->node];
    char *mention = string_format("node %s", node->name);
    char *named = core->node_count == 1 || strstr(cause, mention)
                      ? string_copy(cause)
                      : string_format("%s (on %s)", cause, mention);
    free(mention);
    free(cause);
    return named;
}

/* The rest of the job */

static bool is_other(const struct core_worker *other, const struct core_worker *worker)
{
    return other != worker && worker_stays(other);
}

/* Whether it has hardly trained, in a job whose other workers have. */
static bool is_newcomer(const struct core_worker *worker)
{
    const struct core_job *job = worker->job;
    if (worker->has_entered && job->step - worker->entered_step >= NEWCOMER_STEPS)
        return false;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        if (is_other(other, worker) && other->has_entered &&
            (!worker->has_entered || other->entered_step < worker->entered_step))
            return true;
    }
    return false;
}

/* What a job would have without one worker, and with no new one on its node or on any that is avoided. */
struct alternatives {
    int64_t elsewhere; /* workers on other nodes, if nothing else ran */
    bool are_enough;   /* with those that it has on these nodes */
};

static struct alternatives find_alternatives(struct core *core, const struct core_worker *worker,
                                             bool avoids_only_errors)
{
    const struct core_job *job = worker->job;
    for (size_t i = 0; i < job->suspect_count; i++) {
        const struct suspect *suspect = &job->suspects[i];
        core->nodes[suspect->node].mark =
            suspect->record.avoided_until && (suspect->error || !avoids_only_errors);
    }
    core->nodes[worker->node].mark = 1;

    int64_t elsewhere = worker->seat ? 0 : capacity_of_unmarked(core, job), kept = 0;
    for (size_t i = 0; job->demand.kind == KIND_TRAINING && i < job->worker_count; i++)
        kept += is_other(job->workers[i], worker) && core->nodes[job->workers[i]->node].mark;

    for (size_t i = 0; i < job->suspect_count; i++)
        core->nodes[job->suspects[i].node].mark = 0;
    core->nodes[worker->node].mark = 0;
    int64_t most = job->demand.strategy != STRATEGY_STRICT_PACK ? elsewhere + kept
                   : elsewhere > kept                           ? elsewhere
                                                                : kept;
    return (struct alternatives){elsewhere, most >= job->demand.min_workers};
}

static bool can_do_without(struct core *core, const struct core_worker *worker, bool avoids_only_errors)
{
    struct alternatives alternatives = find_alternatives(core, worker, avoids_only_errors);
    return alternatives.elsewhere > 0 && alternatives.are_enough;
}

/* If peers were evicted in this worker's place, their nodes may have been blamed wrongly, and count as
 * usable. */
bool blame_node(struct step *step, const struct core_worker *worker, const char *cause, int64_t back_off_ms)
{
    if (!can_do_without(step->core, worker, worker->has_lost_peers))
        return false;
    avoidance_begin(step, worker->job, avoidance_note_failure(step, worker, cause), back_off_ms);
    return true;
}

/* Errors */

/* These strike machine after machine in a long job. The words are the C library's and NVIDIA's, so they are
 * the same from a plugin and from Python. The last begins an error of troupe's own CUDA module. */
static bool is_about_hardware(const char *error)
{
    static const char *const signs[] = {
        "No space left on device",
        "Input/output error",
        "Stale file handle",
        "Read-only file system",
        "Connection timed out",
        "No route to host",
        "Network is unreachable",
        "CUDA error",
        "NCCL",
        ": cuda:",
    };
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strstr(error, signs[i]))
            return true;
    return false;
}

/* Passes over numbers, such as ranks and steps, and over paths, which differ between nodes. Returns the
 * length of the word that *text is then at. */
static size_t next_plain_word(const char **text)
{
    for (size_t length;; *text += length) {
        *text += strspn(*text, " \n");
        length = strcspn(*text, " \n");
        if (strcspn(*text, "0123456789/") >= length)
            return length;
    }
}

static bool are_alike(const char *a, const char *b)
{
    for (size_t length; (length = next_plain_word(&a)) == next_plain_word(&b); a += length, b += length)
        if (length == 0 || memcmp(a, b, length) != 0)
            return length == 0;
    return false;
}

/* Other workers may yet get past the place where this one failed, or have. */
static bool has_witness(const struct core_worker *worker, size_t failed_nodes)
{
    const struct core_job *job = worker->job;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct core_worker *other = job->workers[i];
        bool is_further = other->has_entered || other->state > worker->state;
        if (is_other(other, worker) && (is_further || failed_nodes < job->target))
            return true;
    }
    return false;
}

/* For an error that comes before the worker has proved itself. */
static bool has_followed_start(const struct core_worker *worker, const char *error)
{
    const struct core_job *job = worker->job;
    size_t failed_nodes = 0;
    for (size_t i = 0; i < job->suspect_count; i++) {
        const struct suspect *other = &job->suspects[i];
        failed_nodes += other->node != worker->node && other->error && job->step <= other->error_step;
    }

    if (job->demand.kind == KIND_COMMAND) /* whose ranks all stop together */
        return failed_nodes > 0 && !is_about_hardware(error);
    return failed_nodes > 0 && !has_witness(worker, failed_nodes);
}

/* Two nodes may fail at once. So while other workers are left to try, it takes a third failure with no
 * progress, or in other words. The same words after some progress are enough, as from code that runs once in
 * each epoch. */
static bool has_followed_training(const struct core_worker *worker, const char *error)
{
    const struct core_job *job = worker->job;
    size_t earlier = 0, elsewhere = 0;
    for (size_t i = 0; i < job->suspect_count; i++) {
        const struct suspect *other = &job->suspects[i];
        if (!other->error)
            continue;

        bool has_progressed = job->step > other->error_step, is_alike = are_alike(other->error, error);
        if (has_progressed && is_alike && other->node != worker->node && !is_about_hardware(error))
            return true;
        bool counts = (is_alike || !other->was_early) &&
                      (!has_progressed || !(is_about_hardware(error) || is_about_hardware(other->error)));
        earlier += counts;
        elsewhere += counts && other->node != worker->node;
    }
    return elsewhere > 0 && earlier >= (job_count_staying(job) > 1 ? 2 : 1);
}

/* A node that the job has got on without is known to be at fault, and is waited for as a lost one is. */
static bool may_go_on(struct core *core, const struct core_worker *worker, const char *error)
{
    const struct suspect *known = core_suspect(worker->job, worker->node);
    struct alternatives alternatives = find_alternatives(core, worker, true);
    if (is_newcomer(worker))
        return alternatives.are_enough || (known && known->error && known->error_step < worker->job->step);
    return alternatives.are_enough && (alternatives.elsewhere > 0 || is_about_hardware(error));
}

bool blame_error(struct step *step, const struct core_worker *worker, const char *error, enum error_kind kind)
{
    struct core_job *job = worker->job;
    bool is_new = is_newcomer(worker);

    /* A newcomer that the group cannot train without may simply be the one that gets a bad sample. */
    bool is_early = !worker->has_entered || (is_new && job_count_staying(job) > job->demand.min_workers);
    if ((kind == ERROR_REFUSAL && !is_new) ||
        (is_early ? has_followed_start : has_followed_training)(worker, error) ||
        !may_go_on(step->core, worker, error))
        return false;

    struct suspect *suspect = avoidance_note_failure(step, worker, error);
    if (!suspect->error || !is_early) /* a retry that fails at once tells nothing new about the job */
        suspect->error_step = job->step;
    free(suspect->error);
    suspect->error = string_copy(error);
    suspect->was_early = is_early;
    suspect->was_main = worker->has_entered && worker->rank == 0 && kind != ERROR_OF_DEVICE;
    avoidance_begin(step, job, suspect, job->demand.timeout_ms);
    return true;
}

/* Rank 0 does work of its own, such as saving the model, and no survivor does again what it had failed at.
 * With no step after that, the error has had no chance to show that it is the job's. */
void blame_finish(struct step *step, struct core_job *job, int64_t grace_ms)
{
    for (size_t i = 0; !job->repeats_end && i < job->suspect_count; i++) {
        const struct suspect *suspect = &job->suspects[i];
        if (suspect->error && suspect->was_main && suspect->error_step >= job->step) {
            job_fail(step, job, STATUS_FAILED,
                     string_format("%s (on node %s, after the last step)", suspect->error,
                                   step->core->nodes[suspect->node].name));
            return;
        }
    }
    job_stop(step, job, JOB_SUCCEEDED, grace_ms);
}

/* Crashes */

/* Kills that strike all nodes alike single out none of them. */
static uint32_t fewest_failures(const struct core_job *job, uint32_t except)
{
    uint32_t fewest = UINT32_MAX;
    for (size_t i = 0; i < job->worker_count; i++) {
        const struct suspect *suspect = core_suspect(job, job->workers[i]->node);
        uint32_t failures = suspect ? suspect->record.failures : 0;
        if (job->workers[i]->node != except && failures < fewest)
            fewest = failures;
    }
    return fewest == UINT32_MAX ? 0 : fewest;
}

bool blame_crash(struct step *step, const struct core_worker *worker, char *cause)
{
    struct core_job *job = worker->job;
    bool is_spare = is_newcomer(worker) && job_count_staying(job) >= job->demand.min_workers;
    bool is_node_up = step->core->nodes[worker->node].state == NODE_UP;
    struct suspect *suspect = is_node_up ? avoidance_note_failure(step, worker, cause) : NULL;
    bool may_avoid = suspect && can_do_without(step->core, worker, false);

    cause = cause_with_node(step->core, worker, cause);
    bool is_excused =
        job->demand.kind == KIND_TRAINING && may_avoid && (is_spare || suspect->record.back_offs > 0);
    if (is_excused)
        job_excuse_failure(job, cause);
    else if (!job_count_failure(step, job, worker, cause))
        return false;

    bool is_last_try = !is_excused && job->failures == job->demand.max_restarts;
    if (may_avoid &&
        (is_last_try || suspect->record.failures >= fewest_failures(job, worker->node) + CRASHES_IN_A_ROW))
        avoidance_begin(step, job, suspect, CRASH_BACK_OFF_MS);
    return true;
}
