#include "scheduler/state/demand.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <math.h>
#include <string.h>

_Static_assert((int)KIND_COMMAND == JOB_KIND__COMMAND && (int)KIND_ACTOR == JOB_KIND__ACTOR &&
                   (int)KIND_GROUP == JOB_KIND__GROUP,
               "the core numbers the kinds as the protocol does");

_Static_assert((int)ACTIVITY_IDLE == ACTIVITY__ACTIVITY_IDLE &&
                   (int)ACTIVITY_WAITING == ACTIVITY__ACTIVITY_WAITING,
               "and the activities too");

static const char *const strategies[] = {"pack", "spread", "strict_pack", "strict_spread"};

static size_t strategy_named(const char *name)
{
    size_t strategy = 0;
    while (strategy < COUNT_OF(strategies) && strcmp(name, strategies[strategy]) != 0)
        strategy++;
    return strategy;
}

bool strategy_is_known(const char *name)
{
    return strategy_named(name) < COUNT_OF(strategies);
}

void labels_join(char *const *labels, size_t count, struct text *out)
{
    for (size_t i = 0; i < count; i++)
        text_printf(out, "%s\n", labels[i]);
}

int64_t heartbeat_of(const JobSpec *spec)
{
    enum { HEARTBEATS_PER_TIMEOUT = 5 };
    const RecoverySpec *recovery = spec->recovery;
    size_t shortest = size_min(recovery->timeout, size_min(recovery->stop_timeout, recovery->stall_timeout));
    return (int64_t)shortest / HEARTBEATS_PER_TIMEOUT;
}

/* A fraction is rounded down, so that three thirds fit. */
struct resources resources_of(const ResourcesSpec *spec)
{
    static const double rounding_error = 1e-6;
    double cpus = (double)spec->cpus + floor(spec->cpu_share / CORE_CPU_UNIT) * CORE_CPU_UNIT;
    return (struct resources){cpus, (int64_t)(spec->gpus * CORE_WHOLE_GPU + rounding_error), spec->memory};
}

struct demand demand_of(const Submission *submission, uint32_t owner, struct text *labels)
{
    const JobSpec *spec = submission->spec;
    labels_join(spec->labels, spec->n_labels, labels);
    return (struct demand){
        .kind = (enum job_kind)submission->kind,
        .min_workers = (uint32_t)spec->workers->min,
        .max_workers = (uint32_t)spec->workers->max,
        .cpus = resources_of(spec->resources).cpus,
        .gpus = (uint32_t)ceil(spec->resources->gpus),
        .strategy = strcmp(spec->backend, "shm") == 0 ? STRATEGY_STRICT_PACK
                                                      : (enum strategy)strategy_named(spec->placement),
        .labels = text_string(labels),
        .priority = spec->priority,
        .timeout_ms = spec->recovery->timeout,
        .stop_timeout_ms = spec->recovery->stop_timeout,
        .stall_timeout_ms = spec->recovery->stall_timeout,
        .straggler_ratio = spec->recovery->straggler_ratio,
        .max_restarts = (uint32_t)spec->recovery->max_restarts,
        .group = submission->group,
        .has_programs = submission->kind == JOB_KIND__TRAINING && spec->n_command > 0,
        .memory = spec->resources->memory,
        .gpu_share = (uint32_t)(resources_of(spec->resources).gpu_shares % CORE_WHOLE_GPU),
        .owner = owner,
        .array = submission->array ? submission->array->first_job : 0,
        .max_running = submission->array ? submission->array->max_running : 0,
        .is_held = submission->n_after > 0 || (submission->is_held && spec->python_actor),
        .seat = submission->seat,
        .spares_nodes = spec->python_actor != NULL,
    };
}
