#include "scheduler/state/failure.h"

#include "base/clock.h"
#include "base/signals.h"
#include "rpc/proto/message.h"
#include "scheduler/state/last_output.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum {
    TRACEBACK_TO_EXIT_US = 60 * 1000 * 1000, /* an older traceback was one that the program went on from */
    EXIT_TO_NOTICE_US = 1000 * 1000, /* peers may notice a death this much sooner than its node does */
};

void failure_note_output(struct worker *worker, const Output *output)
{
    if (last_output_add(&worker->last_output[output->is_stderr != 0], output->text.data, output->text.len))
        worker->traceback_at = output->time;
}

static int64_t end_of(const struct worker *worker)
{
    return worker && worker->ended_at ? worker->ended_at : clock_unix_microseconds();
}

static bool has_raised(const struct worker *worker)
{
    return worker && worker->traceback_at && end_of(worker) - worker->traceback_at < TRACEBACK_TO_EXIT_US;
}

static void quote_output(FailureInfo *failure, const struct worker *worker)
{
    const struct text *errors = &worker->last_output[1];
    struct excerpt excerpt = last_output_excerpt(&worker->last_output[0], errors, has_raised(worker));

    /* What a process printed before it was killed says nothing of why. */
    int signal = exit_signal(worker->exit_code);
    bool has_said_why = has_raised(worker) || ((errors->length > 0 || excerpt.names_error) &&
                                               (!signal || signal == SIGABRT) && worker->ended_at);
    if (!has_said_why || strstr(failure->cause, excerpt.summary))
        *excerpt.summary = '\0';

    message_set_string(&failure->output, excerpt.lines);
    message_set_string(&failure->summary, excerpt.summary);
}

void failure_note_end(struct job *job, struct worker *worker, const ActorEnd *end)
{
    worker->ended_at = end->time;
    worker->exit_code = end->exit_code;
    if (job->failure && job->failed_worker == worker->id)
        quote_output(job->failure, worker);
}

void failure_note_survival(struct job *job)
{
    if (job->failure)
        job->failure->was_survived = true;
}

/* The words are those of the C library, Gloo, NCCL and PyTorch. */
static bool has_lost_peer(const FailureInfo *failure)
{
    static const char *const signs[] = {
        "Connection reset by peer", "Connection closed by peer", "Broken pipe",
        "remote process exited",    "Timed out waiting",         "collective operation timeout",
        "torch.distributed.Dist"};
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (strstr(failure->summary, signs[i]))
            return true;
    return false;
}

/* A worker that we have stopped did not fail, unless it had raised and its peer missed it. Programs print
 * tracebacks and go on, as when an optional import fails. */
static bool came_before(const FailureInfo *later, const struct worker *worker, const FailureInfo *known)
{
    bool was_stopped = worker && exit_signal(worker->exit_code) == SIGTERM;
    if ((was_stopped && !(has_raised(worker) && has_lost_peer(known))) ||
        (has_lost_peer(later) && !has_lost_peer(known)))
        return false;
    bool is_favoured = has_lost_peer(known) && !has_lost_peer(later);
    return later->time < known->time + (is_favoured ? EXIT_TO_NOTICE_US / 1e6 : 0);
}

static FailureInfo *describe(const struct scheduler *scheduler, const struct effect *effect,
                             const struct worker *worker)
{
    bool was_stopped_after = effect->number && has_raised(worker) && exit_signal(worker->exit_code);
    FailureInfo *failure = message_create(&failure_info__descriptor);
    failure->rank = effect->rank;
    failure->node = string_copy(scheduler->core.nodes[effect->node].name);
    failure->time = (double)(has_raised(worker) ? worker->traceback_at : end_of(worker)) / 1e6;
    failure->cause = was_stopped_after ? string_format("rank %u raised an exception", effect->rank)
                                       : string_copy(effect->text);
    if (worker)
        quote_output(failure, worker);
    return failure;
}

void failure_record(const struct scheduler *scheduler, struct job *job, const struct effect *effect)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    const struct worker *worker = job_worker(job, effect->worker);
    FailureInfo *failure = describe(scheduler, effect, worker);

    bool is_late = effect->number, has_lost_node = scheduler->core.nodes[effect->node].state != NODE_UP;
    bool may_be_cause = job->failure && placed->demand.kind == KIND_COMMAND && !job->has_lost_node &&
                        job->failed_attempt == effect->worker - effect->rank;
    if (is_late && !(may_be_cause && (has_lost_node || came_before(failure, worker, job->failure)))) {
        message_free(failure);
        return;
    }

    message_free(job->failure);
    job->failure = failure;
    job->failed_worker = effect->worker;
    job->failed_attempt = effect->worker - effect->rank;
    job->has_lost_node = has_lost_node;
}
