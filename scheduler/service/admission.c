#include "scheduler/service/admission.h"

#include "base/file.h"
#include "rpc/client/client.h"
#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"
#include "scheduler/driver/decide.h"
#include "scheduler/driver/dependencies.h"
#include "scheduler/service/access.h"
#include "scheduler/service/kernels.h"
#include "scheduler/service/reruns.h"
#include "scheduler/service/validation.h"
#include "scheduler/state/demand.h"

#include <stdlib.h>
#include <unistd.h>

struct admission {
    struct scheduler *scheduler;
    struct stream *stream;  /* paused until the answer */
    Submission *submission; /* the first job's, once there is one */
    struct job **jobs;      /* one, unless it is an array */
    size_t job_count;
    uint32_t resumed; /* the job whose files it inherits, and in whose I/O queue it has the turn; or 0 */
    const struct job *original; /* that it runs again, if that is live */
    Receipt receipt;
    enum status status;
    struct error err;
};

/* Every admission ends here. */
static void answer(struct admission *admission)
{
    if (admission->status == STATUS_OK)
        stream_send(admission->stream, &admission->receipt);
    call_finish(admission->stream, admission->status, &admission->err);
    if (admission->resumed)
        io_queue_leave(&admission->scheduler->io, admission->resumed);

    if (admission->job_count == 0)
        message_free(admission->submission);
    free(admission->jobs);
    free(admission->receipt.missing);
    free(admission->receipt.note);
    free(admission);
}

/* Storing */

/* Leaves the submission with its first index, and returns one for each. The caller frees the list. */
static Submission **expand_array(Submission *submission, size_t count)
{
    Submission **each = memory_new(count, sizeof *each);
    each[0] = submission;
    if (submission->array)
        submission->array->n_indices = 1;
    for (size_t i = 1; i < count; i++) {
        each[i] = message_copy(submission);
        each[i]->identity = random_identity();
        each[i]->array->indices[0] = submission->array->indices[i];
    }
    return each;
}

/* All or none. Their ids follow one another from *first. */
static enum status store_submissions(struct scheduler *scheduler, Submission **each, size_t count,
                                     uint32_t *first, struct error *err)
{
    int64_t last = 0;
    enum status status = store_begin(scheduler->store, err);
    if (status == STATUS_OK)
        status = store_read_last_id(scheduler->store, &last, err);
    *first = (uint32_t)last + 1;

    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        if (each[i]->array && !(each[i]->rerun_of && each[i]->array->first_job))
            each[i]->array->first_job = *first;
        struct encrypted_submission stored;
        submission_encrypt(&scheduler->key, each[i], true, &stored);
        status = store_add_job(scheduler->store, *first + (uint32_t)i, &stored.submission, err);
        encrypted_submission_free(&stored);
    }
    return store_commit(scheduler->store, status, err);
}

static enum status store_jobs(struct admission *admission)
{
    Submission *submission = admission->submission;
    submission_pin_kernels(admission->scheduler, submission);

    int lock;
    uint32_t first = 0;
    size_t count = submission_count_jobs(submission);
    Submission **each = expand_array(submission, count);
    enum status status =
        checkpoints_claim(submission, !checkpoints_are_own(submission), &lock, &admission->err);
    if (status == STATUS_OK)
        status = store_submissions(admission->scheduler, each, count, &first, &admission->err);

    for (size_t i = 0; i < count; i++) {
        if (status == STATUS_OK)
            *APPEND(admission->jobs, admission->job_count) =
                job_create(admission->scheduler, first + (uint32_t)i, each[i]);
        else if (i > 0)
            message_free(each[i]);
    }
    if (admission->jobs)
        admission->jobs[0]->checkpoint_lock = lock;
    else if (lock >= 0)
        close(lock);
    if (status != STATUS_OK)
        scheduler_add_disk_warning(admission->scheduler, &admission->err);
    free(each);
    return status;
}

/* On an I/O thread, if there are many jobs, or files to inherit. */
static void create_results(void *context)
{
    struct admission *admission = context;
    struct job **jobs = admission->jobs;
    if (jobs[0]->submission->continues && results_exist(jobs[0]->results.folder)) {
        admission->status = job_continue_results(jobs[0], &admission->err);
        return;
    }

    size_t begun = 0;
    while (admission->status == STATUS_OK && begun < admission->job_count) {
        admission->status = output_check_unused(jobs[begun]->results.folder, &admission->err);
        if (admission->status == STATUS_OK)
            admission->status = job_create_results(admission->scheduler, jobs[begun++], &admission->err);
    }
    while (admission->status != STATUS_OK && !admission->scheduler->private_results && begun > 0)
        path_remove(jobs[--begun]->results.folder);
}

static void withdraw(struct admission *admission)
{
    struct scheduler *scheduler = admission->scheduler;
    struct error ignored;
    enum status status = store_begin(scheduler->store, &ignored);
    for (size_t i = 0; i < admission->job_count; i++) {
        status = status == STATUS_OK ? store_remove_job(scheduler->store, admission->jobs[i]->id, &ignored)
                                     : status;
        job_destroy(scheduler, admission->jobs[i]);
    }
    store_commit(scheduler->store, status, &ignored);
    scheduler_add_disk_warning(scheduler, &admission->err);
    admission->status = scheduler->private_results ? admission->status : STATUS_FAILED;
}

/* The core must have the jobs before it hears of what they wait for. */
static void submit_to_core(struct admission *admission)
{
    if (admission->status != STATUS_OK) {
        withdraw(admission);
        return;
    }

    struct scheduler *scheduler = admission->scheduler;
    const struct job *first = admission->jobs[0];
    bool is_held = first->submission->n_after > 0;
    admission->receipt.job = first->id;
    for (size_t i = 0; i < admission->job_count; i++)
        job_add(scheduler, admission->jobs[i]);

    struct text labels = {0};
    scheduler_decide(scheduler, (struct event){EVENT_JOB_SUBMITTED, .job = first->id,
                                               .demand = demand_of(first->submission, first->owner, &labels),
                                               .generation = first->results.cursor.formed,
                                               .number = (int64_t)admission->job_count - 1});
    text_free(&labels);
    for (size_t i = 0; is_held && i < admission->job_count; i++)
        dependencies_await(scheduler, admission->jobs[i]);
    scheduler_catch_up(scheduler);
}

static void submit_and_answer(void *context)
{
    submit_to_core(context);
    answer(context);
}

/* Checking */

/* A job that is named may be removed at any time, so this comes in the same turn of the loop as the storing.
 */
static enum status check_named_jobs(const struct admission *admission, struct error *err)
{
    const Submission *submission = admission->submission;
    for (size_t i = 0; i < submission->n_after; i++)
        if (call_look_up_job(admission->scheduler, admission->stream, submission->after[i], NULL, err) !=
            STATUS_OK)
            return error_wrap(err, STATUS_INVALID, "--after");
    return admission->resumed && call_look_up_job(admission->scheduler, admission->stream, admission->resumed,
                                                  NULL, err) != STATUS_OK
               ? error_wrap(err, STATUS_INVALID, "--resume")
               : STATUS_OK;
}

/* Of two errors, the one about the files is the less useful. */
static void check_and_store(void *context)
{
    struct admission *admission = context;
    struct error err;
    enum status status = check_named_jobs(admission, &err);
    if (status == STATUS_OK)
        status = submission_check(admission->scheduler, admission->submission, &err);
    if (status != STATUS_OK)
        admission->status = error_set(&admission->err, status, "%s", err.message);
    if (admission->status == STATUS_OK && admission->receipt.n_missing == 0)
        admission->status = store_jobs(admission);

    if (admission->job_count == 0) {
        answer(admission);
    } else if (admission->resumed || admission->job_count > 1) {
        io_pool_run(admission->scheduler->io.pool, create_results, submit_and_answer, admission);
    } else {
        create_results(admission);
        submit_and_answer(admission);
    }
}

/* I/O thread. */
static void check_files(void *context)
{
    struct admission *admission = context;
    admission->status = submission_check_files(admission->scheduler, admission->submission,
                                               &admission->receipt, &admission->err);
}

/* The turn in a resumed job's queue keeps its files from changing, or being removed, while they are linked.
 */
static void files_checked(void *context)
{
    struct admission *admission = context;
    if (admission->resumed)
        io_queue_enter(&admission->scheduler->io, admission->resumed, IO_INTERLEAVED, check_and_store,
                       admission);
    else
        check_and_store(admission);
}

static void check(struct admission *admission)
{
    const Submission *submission = admission->submission;
    admission->resumed =
        submission->spec && !submission_is_of_actor(submission) ? submission->spec->resumed_job : 0;
    if (submission->n_files > 0)
        io_pool_run(admission->scheduler->io.pool, check_files, files_checked, admission);
    else
        files_checked(admission);
}

/* A rerun */

/* I/O thread. */
static void take_from_original(void *context)
{
    struct admission *admission = context;
    admission->status =
        rerun_complete(admission->scheduler, admission->submission, admission->original, &admission->err);
}

static void original_taken(void *context)
{
    struct admission *admission = context;
    io_queue_leave(&admission->scheduler->io, admission->submission->rerun_of);
    (admission->status == STATUS_OK ? check : answer)(admission);
}

static void begin_turn_of_original(void *context)
{
    struct admission *admission = context;
    admission->original = job_find(admission->scheduler, admission->submission->rerun_of);
    io_pool_run(admission->scheduler->io.pool, take_from_original, original_taken, admission);
}

/* It stays its owner's, so that an administrator does not lend their rights to another's code. */
static void begin_rerun(struct admission *admission)
{
    Submission *submission = admission->submission;
    JobUpdate *original;
    admission->status = call_look_up_job(admission->scheduler, admission->stream, submission->rerun_of,
                                         &original, &admission->err);
    if (admission->status != STATUS_OK) {
        answer(admission);
        return;
    }

    message_set_string(&submission->owner, string_copy(original->info->owner));
    message_free(original);
    io_queue_enter(&admission->scheduler->io, submission->rerun_of, IO_INTERLEAVED, begin_turn_of_original,
                   admission);
}

void admit(struct scheduler *scheduler, Submission *submission, struct stream *stream)
{
    struct admission *admission = memory_new(1, sizeof *admission);
    *admission = (struct admission){scheduler, stream, submission, .receipt = RECEIPT__INIT};
    admission->receipt.note = submission_is_of_actor(submission) ? NULL : scheduler_disk_warning(scheduler);
    message_set_string(&submission->owner, string_copy(call_owner(scheduler, stream)->name));

    stream_pause(stream);
    (submission->rerun_of && submission->spec && scheduler->uploads ? begin_rerun : check)(admission);
}

enum status admit_at_once(struct scheduler *scheduler, Submission *submission, uint32_t *job,
                          struct error *err)
{
    struct admission admission = {scheduler, .submission = submission};
    message_set_string(&submission->owner, string_copy(OWNER_OF_CLUSTER));
    admission.status = submission_check(scheduler, submission, &admission.err);
    if (admission.status == STATUS_OK)
        admission.status = store_jobs(&admission);
    if (admission.job_count > 0) {
        create_results(&admission);
        submit_to_core(&admission);
    } else {
        message_free(submission);
    }

    free(admission.jobs);
    *job = admission.receipt.job;
    *err = admission.err;
    return admission.status;
}
