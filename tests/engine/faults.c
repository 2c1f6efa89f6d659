/* Makes a job's faults happen, in a worker's process. */
#include "base/fault.h"
#include "tests/engine/fake_actor.h"
#include "tests/engine/job.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

static struct {
    const struct job *job;
    size_t worker;
    struct actor *actor;
    struct job_report *report;
    _Atomic int64_t step;
} armed;

void faults_arm(const struct job *job, size_t worker, struct actor *actor, struct job_report *report)
{
    armed.job = job;
    armed.worker = worker;
    armed.actor = actor;
    armed.report = report;
}

/* NULL unless one is due. */
static const struct fault *take_fault(const char *point)
{
    for (size_t i = 0; i < JOB_MAX_FAULTS && armed.job->faults[i].point; i++) {
        const struct fault *fault = &armed.job->faults[i];
        if (fault->worker == armed.worker && strcmp(fault->point, point) == 0 && armed.step >= fault->step &&
            !armed.report->has_fired[i]) {
            armed.report->has_fired[i] = true;
            return fault;
        }
    }
    return NULL;
}

void fault_point(const char *name, int64_t step)
{
    if (step > 0)
        armed.step = step;
    const struct fault *fault = take_fault(name);
    if (!fault)
        return;

    while (fault->action == FAULT_KILL_ONCE_CHECKPOINTED && armed.report->checkpoint == 0)
        usleep(1000);
    if (fault->action == FAULT_GROW || fault->action == FAULT_LEAVE)
        fake_actor_ask(armed.actor, fault->action == FAULT_GROW ? "grow" : "leave");
    else
        raise(SIGKILL);
}

static bool is_ever_missed(const char *vote)
{
    for (size_t i = 0; vote && i < JOB_MAX_FAULTS && armed.job->faults[i].point; i++)
        if (strcmp(armed.job->faults[i].point, vote) == 0)
            return true;
    return false;
}

/* The linker sends the engine's calls here. A real kill splits a vote only by a rare race. */
__typeof__(collective_run) __real_collective_run, __wrap_collective_run;

enum status __wrap_collective_run(struct collective *group, const struct operation *operation,
                                  struct error *err)
{
    enum status status = __real_collective_run(group, operation, err);
    if (status != STATUS_OK || !is_ever_missed(operation->purpose))
        return status;

    /* So that a fault cannot make the vote fail for a worker that is meant to pass it. */
    struct operation barrier = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1,
                                .is_on_host = true};
    __real_collective_run(group, &barrier, err);
    if (!take_fault(operation->purpose))
        return STATUS_OK;

    memset(operation->buffer, 0xff, operation->count * operation->type);
    return error_set(err, STATUS_BROKEN, "the tally did not arrive");
}
