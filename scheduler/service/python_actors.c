#include "scheduler/service/python_actors.h"

#include "rpc/proto/message.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/service/validation.h"
#include "scheduler/state/demand.h"

static enum status count_room(struct scheduler *scheduler, const void *request, struct stream *stream,
                              struct error *err)
{
    Submission *submission = message_copy(request);
    message_set_string(&submission->owner, string_copy(call_owner(scheduler, stream)->name));
    enum status status = submission_check_actor(scheduler, submission, err);
    if (status == STATUS_OK) {
        struct text labels = {0};
        struct demand demand = demand_of(submission, stream_principal(stream).owner, &labels);
        RoomReply reply = ROOM_REPLY__INIT;
        reply.actors = core_count_room(&scheduler->core, &demand);
        stream_send(stream, &reply);
        text_free(&labels);
    }
    message_free(submission);
    return status;
}

/* One that has ended passes, since events about it are ignored. */
static enum status check_python_actor(struct scheduler *scheduler, const struct stream *stream, uint32_t id,
                                      struct error *err)
{
    const struct job *job = job_find(scheduler, id);
    enum status status = call_look_up_job(scheduler, stream, id, NULL, err);
    return status == STATUS_OK && job && !job->submission->spec->python_actor
               ? error_set(err, STATUS_INVALID, "job %u is not a Python actor", id)
               : status;
}

static enum status hold_cpus(struct scheduler *scheduler, const void *message, struct stream *stream,
                             struct error *err)
{
    const CpuRequest *request = message;
    enum status status = check_python_actor(scheduler, stream, request->job, err);
    if (status != STATUS_OK)
        return status;

    bool releases = request->change == CPU_REQUEST__CHANGE__RELEASE;
    scheduler_decide(scheduler,
                     (struct event){releases ? EVENT_CPUS_RELEASED : EVENT_CPUS_WANTED, .job = request->job,
                                    .number = request->change == CPU_REQUEST__CHANGE__TAKE});

    const struct core_job *placed = core_job(&scheduler->core, request->job);
    CpuReply reply = CPU_REPLY__INIT;
    reply.is_done = placed && placed->worker_count > 0 && placed->workers[0]->has_released_cpus == releases;
    stream_send(stream, &reply);
    return STATUS_OK;
}

static enum status start(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err)
{
    uint32_t job = ((const JobQuery *)request)->job;
    enum status status = check_python_actor(scheduler, stream, job, err);
    if (status != STATUS_OK)
        return status;

    scheduler_decide(scheduler, (struct event){EVENT_JOB_RELEASED, .job = job});
    return call_confirm(scheduler, stream, "", err);
}

const struct unary unary_room = {count_room}, unary_hold_cpus = {hold_cpus}, unary_start = {start};
