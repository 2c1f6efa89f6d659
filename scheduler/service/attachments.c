/* The first attach replaces the job's submission, which I/O threads read. So each takes a turn in the job's
 * I/O queue, which also keeps a second from starting before the first is stored. */
#include "scheduler/service/attachments.h"

#include "base/file.h"
#include "rpc/job/keywords.h"
#include "rpc/proto/message.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/access.h"
#include "scheduler/service/owner_rules.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/token.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct attach_call {
    struct scheduler *scheduler;
    struct stream *stream; /* paused until the answer */
    AttachRequest *request;
    struct job *job; /* as of its turn; it is not finalized before that ends */

    /* For the first. The submission borrows the job's files. */
    Submission submission;
    int checkpoint_lock;

    enum status status;
    struct error err;
};

/* Resolving the keys */

/* Workers on different nodes have different folders, and each takes relative paths from its own. */
static enum status resolve(const struct attach_call *call, const JobSpec *command, JobSpec **out,
                           struct error *err)
{
    const AttachRequest *request = call->request;
    bool is_local = call->scheduler->private_results != NULL;
    struct keywords keys = {request->keys,
                            is_local ? request->folder : ".",
                            {request->accepted, request->n_accepted},
                            is_local ? "run" : "submit"};
    return keywords_resolve(command, &keys, out, err);
}

/* A program has only its job's token, so it may not choose a place among other jobs' results. */
static enum status check_checkpoint_dir(const struct scheduler *scheduler, const JobSpec *spec,
                                        struct error *err)
{
    const char *dir = spec->checkpoint->dir;
    if (!*dir || scheduler->private_results || job_was_given(spec, "checkpoint.dir"))
        return STATUS_OK;

    char *state = path_folder(scheduler->job_folders);
    bool is_allowed = *dir == '/' && path_is_confined(dir + 1) && !path_lies_within(dir, state);
    free(state);
    return is_allowed
               ? STATUS_OK
               : error_set(err, STATUS_INVALID,
                           "checkpoint.dir: on a cluster, a program must give a plain absolute path, outside "
                           "the scheduler's --state, and %s is not one",
                           format_quoted(dir).string);
}

/* The description has the paths and the labels as the user gave them, which the job's own keys may not. */
static char *describe(const struct attach_call *call)
{
    const Submission *submission = call->job->submission;
    struct diagnostics diagnostics = {0};
    JobSpec *command = job_parse(&(struct job_text){"job.yaml", submission->description,
                                                    .size = strlen(submission->description)},
                                 &diagnostics),
            *resolved = NULL;
    if (diagnostics.count == 0) {
        JobSpec described = *command;
        described.given = submission->spec->given;
        described.n_given = submission->spec->n_given;
        resolve(call, &described, &resolved, &(struct error){0});
    }

    struct text yaml = {0};
    job_write(resolved ? resolved : call->submission.spec, &yaml);
    message_free(resolved);
    message_free(command);
    diagnostics_free(&diagnostics);
    return yaml.data;
}

/* Answering */

/* A worker that is being stopped has no say in its job. */
static enum status check_standing(struct attach_call *call)
{
    const ActorId *id = call->request->actor;
    const struct core_job *placed = core_job(&call->scheduler->core, id->job);
    const struct core_worker *worker = core_worker(placed, id->worker);
    if (worker && worker->state != WORKER_STOPPING && worker->state != WORKER_RESERVED &&
        job_runs_command(placed))
        return STATUS_OK;
    if (placed && placed->status == STATUS_INVALID)
        return error_set(&call->err, STATUS_INVALID, "%s", placed->error);
    return error_set(&call->err, STATUS_INTERRUPTED, "this worker is being stopped");
}

static void tell_core(struct attach_call *call)
{
    const ActorId *id = call->request->actor;
    struct text labels = {0};
    struct demand demand = demand_of(call->job->submission, call->job->owner, &labels);
    if (call->scheduler->serves_parent) /* such a program is not ours to replace, and may be a notebook */
        demand.stall_timeout_ms = 0;
    if (call->status == STATUS_OK)
        worker_find(call->scheduler, id->job, id->worker)->attach_call = call->request->identity;
    scheduler_decide(call->scheduler,
                     (struct event){EVENT_WORKER_ATTACHED, .job = id->job, .worker = id->worker,
                                    .text = call->status == STATUS_OK ? NULL : call->err.message,
                                    .demand = demand});
    text_free(&labels);
}

/* Every call ends here. */
static void answer(struct attach_call *call)
{
    AttachReply reply = ATTACH_REPLY__INIT;
    if (call->status == STATUS_OK) {
        reply.heartbeat_ms = heartbeat_of(call->job->submission->spec);
        stream_send(call->stream, &reply);
    }
    call_finish(call->stream, call->status, &call->err);
    io_queue_leave(&call->scheduler->io, call->request->actor->job);

    if (call->checkpoint_lock >= 0)
        close(call->checkpoint_lock);
    message_free(call->submission.spec);
    free(call->submission.description);
    message_free(call->request);
    free(call);
}

/* The first */

/* I/O thread. */
static void prepare_results(void *context)
{
    struct attach_call *call = context;
    const char *results = call->job->results.folder;
    call->status = checkpoints_attach(&call->submission, results, &call->checkpoint_lock, &call->err);
    if (call->status == STATUS_OK && !call->scheduler->private_results)
        call->status = checkpoints_note_dir(&(struct checkpoint_dir){&call->submission, results}, &call->err);
    if (call->status == STATUS_OK)
        call->status = results_replace_description(results, call->submission.description, &call->err);
}

static void adopt_submission(struct attach_call *call)
{
    struct job *job = call->job;
    Submission earlier = *job->submission;
    *job->submission = call->submission;
    call->submission = earlier;
    if (call->checkpoint_lock >= 0) {
        int lock = job->checkpoint_lock;
        job->checkpoint_lock = call->checkpoint_lock;
        call->checkpoint_lock = lock;
    }
}

/* If the scheduler dies between storing this and the core's change, it comes back to a training job whose
 * programs have not attached yet. */
static void become_training(void *context)
{
    struct attach_call *call = context;
    struct job *job = call->job;
    enum status standing = check_standing(call);
    struct encrypted_submission stored;
    submission_encrypt(&call->scheduler->key, &call->submission, true, &stored);
    if (standing == STATUS_OK && call->status == STATUS_OK)
        call->status =
            store_replace_submission(call->scheduler->store, job->id, &stored.submission, &call->err);
    encrypted_submission_free(&stored);
    if (standing == STATUS_OK && call->status == STATUS_OK)
        adopt_submission(call);

    if (standing == STATUS_OK)
        tell_core(call);
    else
        call->status = standing;
    answer(call);
}

/* Each */

static enum status check_keys(struct attach_call *call)
{
    const Submission *submission = call->job->submission;
    const struct worker *worker = worker_find(call->scheduler, call->job->id, call->request->actor->worker);
    if (worker->attach_call && worker->attach_call != call->request->identity)
        return error_set(
            &call->err, STATUS_INVALID,
            "this worker has already attached; a command may make one troupe.Loop, Strategy or Trainer, "
            "in one of its processes, so run each training as a job of its own");

    JobSpec **resolved = &call->submission.spec;
    enum status status = resolve(call, submission->spec, resolved, &call->err);
    if (status != STATUS_OK)
        return status;
    if (submission->kind == JOB_KIND__TRAINING)
        return keywords_compare(submission->spec, *resolved, &call->err);

    status = check_checkpoint_dir(call->scheduler, *resolved, &call->err);
    return status == STATUS_OK
               ? owner_check_keys(call->scheduler->owners[call->job->owner], *resolved, &call->err)
               : status;
}

static void begin_turn(void *context)
{
    struct attach_call *call = context;
    call->job = job_find(call->scheduler, call->request->actor->job);
    call->status = check_standing(call);
    if (call->status != STATUS_OK) {
        answer(call);
        return;
    }

    call->status = check_keys(call);
    if (call->status != STATUS_OK || call->job->submission->kind == JOB_KIND__TRAINING) {
        tell_core(call);
        answer(call);
        return;
    }

    JobSpec *resolved = call->submission.spec;
    call->submission = *call->job->submission;
    call->submission.kind = JOB_KIND__TRAINING;
    call->submission.spec = resolved;
    call->submission.description = describe(call);
    io_pool_run(call->scheduler->io.pool, prepare_results, become_training, call);
}

/* Its node then reports its exit. */
static void note_failure(struct scheduler *scheduler, const AttachRequest *request, struct stream *stream)
{
    struct worker *worker = worker_find(scheduler, request->actor->job, request->actor->worker);
    if (worker && !worker->attach_call && !worker->failure)
        worker->failure = string_copy(request->failure);
    stream_send(stream, &(AttachReply)ATTACH_REPLY__INIT);
}

static enum status attach(struct scheduler *scheduler, const void *request, struct stream *stream,
                          struct error *err)
{
    const ActorId *id = ((const AttachRequest *)request)->actor;
    if (!id || !call_is_from_worker(stream, id->job))
        return error_set(err, STATUS_FAILED, OUT_OF_SCOPE);
    if (*((const AttachRequest *)request)->failure) {
        note_failure(scheduler, request, stream);
        return STATUS_OK;
    }

    struct attach_call *call = memory_new(1, sizeof *call);
    *call = (struct attach_call){scheduler, stream, stream_keep_message(stream), .checkpoint_lock = -1};
    stream_pause(stream);
    io_queue_enter(&scheduler->io, id->job, IO_INTERLEAVED, begin_turn, call);
    return STATUS_OK;
}

const struct unary unary_attach = {attach};
