/* The membership and rollback events. */
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>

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
    membership->backend = string_copy(choose_backend(scheduler, placed, placed->world_size));

    const struct core_worker **members = members_of(placed);
    for (uint32_t rank = 0; rank < placed->world_size && members[rank]; rank++) {
        const struct worker *worker = scheduler_worker(scheduler, job->id, members[rank]->id);
        WorkerRecord *member = *APPEND(membership->workers, membership->n_workers) =
            message_create(&worker_record__descriptor);
        member->rank = rank;
        member->pid = worker->pid;
        member->node = string_copy(scheduler->core.nodes[members[rank]->node].name);
        member->device = string_copy(worker->endpoint ? worker->endpoint->device : "");
        member->optimizer_bytes = worker->endpoint ? (int64_t)worker->endpoint->optimizer_bytes : 0;
    }
    free(members);
}

void membership_formed(struct scheduler *scheduler, struct job *job, const GroupReady *group_ready)
{
    struct cursor *cursor = &job->results.cursor;
    if (group_ready->generation <= cursor->formed)
        return;

    PointRecord point = POINT_RECORD__INIT;
    point.step = group_ready->step;
    Record rollback = RECORD__INIT, membership = RECORD__INIT, *records[2];
    rollback.kind_case = RECORD__KIND_ROLLBACK;
    rollback.rollback = &point;
    membership.kind_case = RECORD__KIND_MEMBERSHIP;
    membership.membership = job->membership;

    /* A job that was queued again with a checkpoint of its last step has lost nothing. */
    size_t count = 0;
    if (group_ready->is_restored && cursor->formed &&
        (group_ready->next_record < cursor->next_record || !job->was_requeued))
        records[count++] = &rollback;
    if (job->membership && (uint64_t)job->membership->generation == group_ready->generation) {
        job->membership->step = group_ready->step;
        records[count++] = &membership;
    }

    cursor->formed = group_ready->generation;
    if (group_ready->is_restored)
        cursor->next_record = group_ready->next_record;
    job->was_requeued = false;
    job->data = job->data ? job->data : string_copy(group_ready->data);
    job_record(scheduler, job, records, count);
    scheduler_decide(scheduler,
                     (struct event){EVENT_JOB_FORMED, .job = job->id, .generation = group_ready->generation});
}
