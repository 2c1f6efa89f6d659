#include "scheduler/service/admission.h"

#include "base/file.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "scheduler/driver/decide.h"
#include "scheduler/service/request.h"
#include "scheduler/service/validation.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct admission {
    struct scheduler *scheduler;
    struct stream *stream;  /* paused until the answer */
    Submission *submission; /* the job's, once there is one */
    struct job *job;
    uint32_t resumed; /* the job whose files it inherits, and in whose I/O queue it has the turn; or 0 */
    Receipt receipt;
    enum status status;
    struct error err;
};

/* NULL if the job cannot run on that node. */
static const char *kernels_of(const struct scheduler *scheduler, uint32_t node, const JobSpec *spec)
{
    const NodeHello *hello = scheduler->nodes[node].hello;
    const struct strings labels = {hello->labels, hello->n_labels};
    for (size_t i = 0; i < spec->n_labels; i++)
        if (!strings_have(&labels, spec->labels[i]))
            return NULL;
    for (size_t i = 0; scheduler->core.nodes[node].state != NODE_LOST && i < labels.count; i++)
        if (strncmp(labels.items[i], JOB_KERNELS_LABEL "=", strlen(JOB_KERNELS_LABEL) + 1) == 0)
            return labels.items[i];
    return NULL;
}

/* CPU kernels differ in their last bits, so an exact job keeps to nodes that have the same ones. A
 * Boyer-Moore vote picks those of the majority, if there is one. */
static void pin_kernels(const struct scheduler *scheduler, JobSpec *spec)
{
    const char *leader = NULL;
    size_t lead = 0;
    for (uint32_t node = 0; node < scheduler->core.node_count; node++) {
        const char *kernels = kernels_of(scheduler, node, spec);
        if (kernels && lead == 0)
            leader = kernels;
        if (kernels)
            lead = strcmp(kernels, leader) == 0 ? lead + 1 : lead - 1;
    }
    if (leader && !strings_have(&(struct strings){spec->labels, spec->n_labels}, leader))
        *MESSAGE_APPEND(spec, labels) = string_copy(leader);
}

/* Every admission ends here. */
static void answer(struct admission *admission)
{
    if (admission->status == STATUS_OK)
        stream_send(admission->stream, &admission->receipt);
    call_finish(admission->stream, admission->status, &admission->err);
    if (admission->resumed)
        io_queue_leave(&admission->scheduler->io, admission->resumed);

    if (!admission->job)
        message_free(admission->submission);
    free(admission->receipt.missing);
    free(admission->receipt.note);
    free(admission);
}

static enum status store_job(struct admission *admission)
{
    Submission *submission = admission->submission;
    if (submission->kind == JOB_KIND__TRAINING && submission->spec->trainer->exact &&
        submission->spec->resources->gpus == 0)
        pin_kernels(admission->scheduler, submission->spec);

    int lock;
    uint32_t id = 0;
    enum status status =
        checkpoints_claim(submission, !checkpoints_are_own(submission), &lock, &admission->err);
    if (status == STATUS_OK)
        status = store_add_job(admission->scheduler->store, submission, &id, &admission->err);
    if (status == STATUS_OK) {
        admission->job = job_create(admission->scheduler, id, submission);
        admission->job->checkpoint_lock = lock;
    } else {
        if (lock >= 0)
            close(lock);
        scheduler_add_disk_warning(admission->scheduler, &admission->err);
    }
    return status;
}

/* On an I/O thread, if there are files to inherit. */
static void create_results(void *context)
{
    struct admission *admission = context;
    const char *folder = admission->job->results.folder;
    if (admission->job->submission->continues && results_exist(folder)) {
        admission->status = job_continue_results(admission->job, &admission->err);
        return;
    }

    admission->status = output_check_unused(folder, &admission->err);
    if (admission->status != STATUS_OK)
        return;

    admission->status = job_create_results(admission->scheduler, admission->job, &admission->err);
    if (admission->status != STATUS_OK && !admission->scheduler->private_results)
        path_remove(folder);
}

static void submit_to_core(struct admission *admission)
{
    struct scheduler *scheduler = admission->scheduler;
    struct job *job = admission->job;
    if (admission->status == STATUS_OK) {
        struct text labels = {0};
        admission->receipt.job = job->id;
        job_add(scheduler, job);
        scheduler_decide(scheduler, (struct event){EVENT_JOB_SUBMITTED, .job = job->id,
                                                   .demand = demand_of(job->submission, &labels),
                                                   .generation = job->results.cursor.formed});
        text_free(&labels);
    } else {
        store_remove_job(scheduler->store, job->id, &(struct error){0});
        job_destroy(scheduler, job);
        scheduler_add_disk_warning(scheduler, &admission->err);
        admission->status = scheduler->private_results ? admission->status : STATUS_FAILED;
    }
}

static void submit_and_answer(void *context)
{
    submit_to_core(context);
    answer(context);
}

/* Of two errors, the one about the files is the less useful. */
static void check_and_store(void *context)
{
    struct admission *admission = context;
    struct error err;
    enum status status = submission_check(admission->scheduler, admission->submission, &err);
    if (status != STATUS_OK)
        admission->status = error_set(&admission->err, status, "%s", err.message);
    if (admission->status == STATUS_OK && admission->receipt.n_missing == 0)
        admission->status = store_job(admission);

    if (!admission->job) {
        answer(admission);
    } else if (admission->resumed) {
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

void admit(struct scheduler *scheduler, Submission *submission, struct stream *stream)
{
    bool is_from_cli = submission->kind == JOB_KIND__TRAINING || submission->kind == JOB_KIND__COMMAND;
    struct admission *admission = memory_new(1, sizeof *admission);
    *admission = (struct admission){scheduler, stream, submission, .receipt = RECEIPT__INIT};
    admission->resumed = is_from_cli && submission->spec ? submission->spec->resumed_job : 0;
    admission->receipt.note = is_from_cli ? scheduler_disk_warning(scheduler) : NULL;

    stream_pause(stream);
    if (submission->n_files > 0)
        io_pool_run(scheduler->io.pool, check_files, files_checked, admission);
    else
        files_checked(admission);
}

enum status admit_at_once(struct scheduler *scheduler, Submission *submission, uint32_t *job,
                          struct error *err)
{
    struct admission admission = {scheduler, .submission = submission};
    admission.status = submission_check(scheduler, submission, &admission.err);
    if (admission.status == STATUS_OK)
        admission.status = store_job(&admission);
    if (admission.job) {
        create_results(&admission);
        submit_to_core(&admission);
    } else {
        message_free(submission);
    }

    *job = admission.receipt.job;
    *err = admission.err;
    return admission.status;
}
