#include "scheduler/service/reruns.h"

#include "rpc/job/env.h"
#include "rpc/proto/message.h"
#include "scheduler/service/access.h"
#include "scheduler/storage/original.h"

#include <stdlib.h>
#include <string.h>

enum status original_of_job(const struct scheduler *scheduler, uint32_t id, const struct job *live,
                            Submission **out, struct error *err)
{
    if (live) {
        *out = message_copy(live->submission);
        return STATUS_OK;
    }

    char *results = scheduler_job_folder(scheduler, id);
    enum status status = original_read(results, out, err);
    free(results);
    return status == STATUS_OK ? status : error_wrap(err, status, "job %u", id);
}

static enum status fill_passed_env(JobSpec *spec, const JobSpec *original, struct error *err)
{
    for (size_t i = 0; i < spec->n_passed_env; i++) {
        size_t length = strlen(spec->passed_env[i]), at = 0;
        if (strchr(spec->passed_env[i], '='))
            continue;

        while (at < original->n_passed_env &&
               !env_is_named(original->passed_env[at], spec->passed_env[i], length))
            at++;
        if (at == original->n_passed_env)
            return error_set(err, STATUS_INVALID, "--env %s: the job had no such variable",
                             spec->passed_env[i]);
        message_set_string(&spec->passed_env[i], string_copy(original->passed_env[at]));
    }
    return STATUS_OK;
}

enum status rerun_complete(const struct scheduler *scheduler, Submission *submission, const struct job *live,
                           struct error *err)
{
    Submission *original;
    enum status status = original_of_job(scheduler, submission->rerun_of, live, &original, err);
    if (status != STATUS_OK)
        return status;

    char *results = scheduler_job_folder(scheduler, submission->rerun_of);
    char *uploads = scheduler_uploads_of(scheduler, submission->owner);
    status = submission_decrypt(&scheduler->key, original, err);
    if (status == STATUS_OK)
        status = fill_passed_env(submission->spec, original->spec, err);
    if (status == STATUS_OK)
        status = original_restore_uploads(results, original, uploads, err);

    if (submission->array && submission->array->first_job)
        submission->array->first_job = original->array ? original->array->first_job : 0;
    MESSAGE_CLEAR(submission, files);
    free(submission->files);
    submission->files = original->files;
    submission->n_files = original->n_files;
    original->files = NULL;
    original->n_files = 0;
    message_free(original);
    free(uploads);
    free(results);
    return status;
}

/* Original */

struct original_call {
    struct scheduler *scheduler;
    struct stream *stream; /* paused until the answer */
    uint32_t job;
    const struct job *live;
    enum status status;
    struct error err;
    Submission *original;
};

/* I/O thread. */
static void read_original(void *context)
{
    struct original_call *call = context;
    call->status = original_of_job(call->scheduler, call->job, call->live, &call->original, &call->err);
    if (call->status == STATUS_OK)
        call->status = submission_decrypt(&call->scheduler->key, call->original, &call->err);
    if (call->status != STATUS_OK)
        return;

    JobSpec *spec = call->original->spec;
    MESSAGE_CLEAR(call->original, files);
    while (spec->n_secret_env > 0)
        free(spec->secret_env[--spec->n_secret_env]);
    for (size_t i = 0; i < spec->n_passed_env; i++)
        spec->passed_env[i][strcspn(spec->passed_env[i], "=")] = '\0';
}

static void answer(void *context)
{
    struct original_call *call = context;
    if (call->status == STATUS_OK &&
        strcmp(call->original->owner, call_owner(call->scheduler, call->stream)->name) == 0)
        message_set_string(&call->original->owner, string_copy(""));
    if (call->status == STATUS_OK)
        stream_send(call->stream, call->original);
    call_finish(call->stream, call->status, &call->err);
    io_queue_leave(&call->scheduler->io, call->job);
    message_free(call->original);
    free(call);
}

static void begin_turn(void *context)
{
    struct original_call *call = context;
    call->live = job_find(call->scheduler, call->job);
    io_pool_run(call->scheduler->io.pool, read_original, answer, call);
}

static enum status send_original(struct scheduler *scheduler, const void *request, struct stream *stream,
                                 struct error *err)
{
    uint32_t id = ((const JobQuery *)request)->job;
    enum status status = call_look_up_job(scheduler, stream, id, NULL, err);
    if (status != STATUS_OK)
        return status;

    struct original_call *call = memory_new(1, sizeof *call);
    *call = (struct original_call){scheduler, stream, .job = id};
    stream_pause(stream);
    io_queue_enter(&scheduler->io, id, IO_INTERLEAVED, begin_turn, call);
    return STATUS_OK;
}

const struct unary unary_original = {send_original};
