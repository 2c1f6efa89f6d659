#include "scheduler/dispatch/membership.h"

#include "rpc/proto/message.h"
#include "scheduler/state/node.h"

#include <stdlib.h>
#include <string.h>

const struct core_worker **membership_by_rank(const struct core_job *job)
{
    const struct core_worker **members = memory_new(job->world_size + job->leavers, sizeof *members);
    for (size_t i = 0; i < job->worker_count; i++)
        if (job->workers[i]->is_member && job->workers[i]->rank < job->world_size + job->leavers)
            members[job->workers[i]->rank] = job->workers[i];
    return members;
}

static bool is_ranked_below(const struct core_worker *worker, uint32_t ranks)
{
    return worker->is_member && worker->rank < ranks;
}

const char *membership_host_backend(const struct scheduler *scheduler, const struct core_job *job,
                                    uint32_t ranks)
{
    const struct core_worker *previous = NULL;
    bool is_spread = false;
    for (size_t i = 0; i < job->worker_count; i++) {
        if (is_ranked_below(job->workers[i], ranks)) {
            is_spread |= previous && previous->node != job->workers[i]->node;
            previous = job->workers[i];
        }
    }
    return is_spread || strcmp(job_find(scheduler, job->id)->submission->spec->backend, "gloo") == 0 ? "gloo"
                                                                                                     : "shm";
}

const char *membership_backend(const struct scheduler *scheduler, const struct core_job *job)
{
    const JobSpec *spec = job_find(scheduler, job->id)->submission->spec;
    bool has_mig = false;
    for (size_t i = 0; i < job->worker_count; i++)
        has_mig |= is_ranked_below(job->workers[i], job->world_size) &&
                   scheduler->nodes[job->workers[i]->node].hello->has_mig;

    bool suits_nccl = strcmp(spec->backend, "auto") == 0 && strcmp(spec->device, "cuda") == 0 && !has_mig &&
                      spec->resources->gpus >= 1; /* with less, or with their own, workers may share one */
    return suits_nccl || strcmp(spec->backend, "nccl") == 0
               ? "nccl"
               : membership_host_backend(scheduler, job, job->world_size);
}

/* Ranks may have changed again by the time the group says that it has formed, so they are noted now. */
void membership_prepare(struct scheduler *scheduler, struct job *job)
{
    const struct core_job *placed = core_job(&scheduler->core, job->id);
    if (job->membership && (uint64_t)job->membership->generation == placed->generation)
        return;

    message_free(job->membership);
    MembershipRecord *membership = job->membership = message_create(&membership_record__descriptor);
    membership->generation = (int64_t)placed->generation;
    membership->reason = string_copy(!placed->has_formed ? "start"
                                     : placed->cause     ? placed->cause
                                                         : "workers were added");
    membership->backend = string_copy(membership_backend(scheduler, placed));
    if (placed->demand.has_programs) {
        membership->program_case = MEMBERSHIP_RECORD__PROGRAM_LOG_EVERY;
        membership->log_every = job->submission->spec->trainer->log_every;
    }

    const struct core_worker **members = membership_by_rank(placed);
    for (uint32_t rank = 0; rank < placed->world_size && members[rank]; rank++) {
        const struct worker *worker = worker_find(scheduler, job->id, members[rank]->id);
        WorkerRecord *member = *APPEND(membership->workers, membership->n_workers) =
            message_create(&worker_record__descriptor);
        member->rank = rank;
        member->pid = worker->pid;
        member->node = string_copy(scheduler->core.nodes[members[rank]->node].name);
        member->device = string_copy(worker->endpoint ? worker->endpoint->device : "");
        member->optimizer_bytes = worker->endpoint ? (int64_t)worker->endpoint->optimizer_bytes : 0;
        for (size_t i = 0; worker->endpoint && i < worker->endpoint->n_shards; i++)
            *APPEND(member->shards, member->n_shards) = worker->endpoint->shards[i];
    }
    free(members);
}
