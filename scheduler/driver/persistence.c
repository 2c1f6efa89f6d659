#include "scheduler/driver/persistence.h"

#include "base/file.h"
#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"
#include "rpc/proto/store.pb-c.h"
#include "scheduler/dispatch/info.h"
#include "scheduler/driver/dependencies.h"
#include "scheduler/driver/time_limits.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/node.h"
#include "scheduler/state/owner.h"
#include "scheduler/storage/history.h"

#include <stdlib.h>

/* The fields that a StoredJob and a StoredWorker have from the core, as they are. */
/* clang-format off */
#define JOB_FIELDS(X) \
    X(state) X(target) X(next_worker) X(is_stopping) X(ending) X(status) X(exit_code) X(failures) X(restarts) X(step) \
    X(furthest_step) X(phase) X(generation) X(trained) X(aborted) X(world_size) X(has_formed) X(finished) \
    X(has_failed_rank) X(attempt) X(has_run_end) X(repeats_end) X(moves) X(resizes) X(restarts_at_launch) \
    X(other_restarts)
#define WORKER_FIELDS(X) X(id) X(rank) X(state) X(grace_ms) X(is_leaving) X(is_member) X(may_hold_state) X(has_ended) \
    X(owes_files) X(owes_checkpoint) X(has_attached) X(has_entered) X(is_done) X(is_main)
/* clang-format on */
#define STORE(field) stored->field = placed->field;
#define RESTORE(field) placed->field = stored->field;

static StoredWorker *store_worker(struct scheduler *scheduler, const struct core_worker *placed)
{
    StoredWorker *stored = message_create(&stored_worker__descriptor);
    WORKER_FIELDS(STORE)
    stored->node = string_copy(scheduler->core.nodes[placed->node].name);
    stored->gpus = placed->gpus;
    stored->seat = placed->seat ? placed->seat->id : 0;
    const struct worker *worker = worker_find(scheduler, placed->job->id, placed->id);
    stored->pid = worker->pid;
    stored->attach_call = worker->attach_call;
    return stored;
}

static enum status store_progress(struct scheduler *scheduler, const struct job *job,
                                  const struct core_job *placed, struct error *err)
{
    StoredJob *stored = message_create(&stored_job__descriptor);
    JOB_FIELDS(STORE)
    if (job_has_ended(placed)) { /* but is not finalized, so after a restart it ends again */
        stored->state = job->live_state;
        stored->is_stopping = true;
    }
    stored->error = string_copy(placed->error ? placed->error : "");
    stored->cause = string_copy(placed->cause ? placed->cause : "");
    stored->cancellation = string_copy(placed->cancellation ? placed->cancellation : "");
    stored->fingerprint = job->fingerprint;
    stored->submitted = job->submitted;
    stored->started = job->started;
    stored->port = job->port;
    stored->ran_for = job->ran_for;
    stored->running_since = job->running_since;
    stored->failure = job->failure ? message_copy(job->failure) : NULL;
    stored->pins = string_copy(job->pins ? job->pins : "");
    stored->was_requeued = job->was_requeued;
    stored->data = string_copy(job->data ? job->data : "");
    for (size_t i = 0; i < placed->former_node_count; i++)
        *APPEND(stored->former_nodes, stored->n_former_nodes) =
            string_copy(scheduler->core.nodes[placed->former_nodes[i]].name);
    for (size_t i = 0; i < placed->worker_count; i++)
        *APPEND(stored->workers, stored->n_workers) = store_worker(scheduler, placed->workers[i]);

    enum status status = store_update_job(scheduler->store, job->id, stored, err);
    message_free(stored);
    return status;
}

void persistence_mark(struct scheduler *scheduler, struct job *job)
{
    if (!job->is_unstored)
        *APPEND(scheduler->unstored.items, scheduler->unstored.count) = job->id;
    job->is_unstored = true;
}

/* Sets ends[i] for each job whose end it stores. */
static enum status store_marked(struct scheduler *scheduler, JobUpdate **ends, struct error *err)
{
    enum status status = store_begin(scheduler->store, err);
    for (size_t i = 0; status == STATUS_OK && i < scheduler->unstored.count; i++) {
        struct job *job = job_find(scheduler, scheduler->unstored.items[i]);
        const struct core_job *placed = core_job(&scheduler->core, job->id);
        ends[i] = job->is_end_recorded ? job_describe_end(scheduler, job) : NULL;
        status = ends[i] ? history_add(scheduler->store, job->id, ends[i], err)
                         : store_progress(scheduler, job, placed, err);
    }
    return store_commit(scheduler->store, status, err);
}

void persistence_flush(struct scheduler *scheduler, end_handler *on_end)
{
    struct id_list *ids = &scheduler->unstored;
    JobUpdate **ends = memory_new(ids->count, sizeof *ends);
    bool was_failing = scheduler->store_failure.message[0];
    bool is_stored = store_marked(scheduler, ends, &scheduler->store_failure) == STATUS_OK;
    if (is_stored)
        scheduler->store_failure.message[0] = '\0';
    else if (!was_failing)
        scheduler_log(scheduler, "%s", scheduler->store_failure.message);

    for (size_t i = 0; i < ids->count; i++) {
        struct job *job = job_find(scheduler, ids->items[i]);
        job->is_unstored = !is_stored;
        if (ends[i] && is_stored)
            on_end(scheduler, job, ends[i]);
        else
            message_free(ends[i]);
    }
    ids->count = is_stored ? 0 : ids->count;
    free(ends);
}

static enum status restore_node(void *context, int64_t drain, const ProtobufCBinaryData blobs[2],
                                struct error *err)
{
    struct scheduler *scheduler = context;
    NodeHello *hello = message_unpack(&node_hello__descriptor, blobs[0]);
    if (!hello)
        return error_set(err, STATUS_INVALID, "the record of a node in " STORE_FILE_NAME " is damaged");

    struct text labels = {0};
    struct event joined = node_adopt_hello(scheduler, hello, &labels);
    StoredOutage *outage = blobs[1].len > 0 ? message_unpack(&stored_outage__descriptor, blobs[1]) : NULL;
    scheduler->nodes[joined.node].outage = outage;
    core_restore_node(&scheduler->core, &joined, (enum drain)drain, outage != NULL);
    text_free(&labels);
    message_free(hello);
    return STATUS_OK;
}

static void restore_worker(struct scheduler *scheduler, struct core_job *job, const StoredWorker *stored)
{
    struct core *core = &scheduler->core;
    uint32_t node = node_index(scheduler, stored->node);
    struct core_worker *seat =
        job->demand.group ? core_worker(core_job(core, job->demand.group), stored->seat) : NULL;
    if (node == core->node_count || core->nodes[node].state == NODE_LOST)
        return;

    struct core_worker *placed = core_restore_worker(core, job, node, stored->gpus, seat);
    WORKER_FIELDS(RESTORE)
    struct worker *worker = worker_find(scheduler, job->id, placed->id);
    worker->pid = stored->pid;
    worker->attach_call = stored->attach_call;
}

static void restore_progress(struct scheduler *scheduler, struct job *job, struct core_job *placed,
                             const StoredJob *stored)
{
    JOB_FIELDS(RESTORE)
    placed->error = stored->status != STATUS_OK ? string_copy(stored->error) : NULL;
    placed->cause = *stored->cause ? string_copy(stored->cause) : NULL;
    placed->cancellation = *stored->cancellation ? string_copy(stored->cancellation) : NULL;
    job->fingerprint = stored->fingerprint;
    job->pins = *stored->pins ? string_copy(stored->pins) : NULL;
    job->live_state = placed->state;
    job->submitted = stored->submitted;
    job->started = stored->started;
    job->port = stored->port;
    job->ran_for = stored->ran_for;
    job->running_since = stored->running_since;
    job->failure = stored->failure ? message_copy(stored->failure) : NULL;
    job->failed_worker = job->failed_attempt = UINT32_MAX; /* its last words are no longer at hand */
    job->was_requeued = stored->was_requeued;
    job->data = *stored->data ? string_copy(stored->data) : NULL;
    for (size_t i = 0; i < stored->n_former_nodes; i++) {
        uint32_t node = node_index(scheduler, stored->former_nodes[i]);
        if (node < scheduler->core.node_count)
            *APPEND(placed->former_nodes, placed->former_node_count) = node;
    }
    for (size_t i = 0; i < stored->n_workers; i++)
        restore_worker(scheduler, placed, stored->workers[i]);
}

/* Version 1 had no owners, no fractions of a GPU, no stop or stall timeout, and no mode or date for an
 * upload, only whether it was executable. */
static void migrate(Submission *submission)
{
    enum { STOP_TIMEOUT_MS = 30000, STALL_TIMEOUT_MS = 300000 };
    ResourcesSpec *resources = submission->spec->resources;
    resources->gpus += (double)resources->whole_gpus;
    resources->whole_gpus = 0;
    if (!*submission->owner)
        submission->owner = string_copy(OWNER_OF_CLUSTER);
    if (!submission->spec->recovery->stall_timeout)
        submission->spec->recovery->stall_timeout = STALL_TIMEOUT_MS;
    if (submission->identity)
        return;

    submission->spec->recovery->stop_timeout = STOP_TIMEOUT_MS;
    for (size_t i = 0; i < submission->n_files; i++) {
        submission->files[i]->mode = submission->files[i]->is_executable ? 0755 : 0644;
        submission->files[i]->modified = INT64_C(1000000000000000000);
    }
}

static enum status reopen_results(struct scheduler *scheduler, struct job *job, struct error *err)
{
    enum status status = checkpoints_claim(job->submission, false, &job->checkpoint_lock, err);
    if (status == STATUS_OK)
        status = checkpoints_check_claim(job->submission, err);
    struct error later, *first = status == STATUS_OK ? err : &later;
    enum status reopened = results_exist(job->results.folder) ? results_reopen(&job->results, first)
                                                              : job_create_results(scheduler, job, first);
    return status == STATUS_OK ? reopened : status;
}

static enum status restore_job(void *context, int64_t id, const ProtobufCBinaryData blobs[2],
                               struct error *err)
{
    struct scheduler *scheduler = context;
    Submission *submission = message_unpack(&submission__descriptor, blobs[0]);
    StoredJob *stored = message_unpack(&stored_job__descriptor, blobs[1]);
    bool is_whole =
        submission && submission->spec && submission->spec->recovery && submission->spec->resources;
    if (is_whole)
        migrate(submission);
    if (!is_whole || !stored || owner_number(scheduler, submission->owner) == scheduler->owner_count) {
        message_free(submission);
        message_free(stored);
        return error_set(err, STATUS_INVALID, "the record of job %lld in " STORE_FILE_NAME " is damaged",
                         (long long)id);
    }

    struct job *job = job_create(scheduler, (uint32_t)id, submission);
    struct text labels = {0};
    submission->is_held = false; /* its Start may have been lost */
    struct demand demand = demand_of(submission, job->owner, &labels);
    if (!core_job(&scheduler->core, demand.group))
        demand.group = 0; /* both had ended, and the group was finalized first */

    job_add(scheduler, job);
    struct core_job *placed = core_restore_job(&scheduler->core, job->id, &demand);
    if (blobs[1].len > 0)
        restore_progress(scheduler, job, placed, stored);
    job_check_write(scheduler, job, reopen_results(scheduler, job, err), err);
    job_check_write(scheduler, job, submission_decrypt(&scheduler->key, submission, err), err);
    placed->step = results_step(&job->results);
    time_limit_update(scheduler, job, placed->state == JOB_RUNNING);
    dependencies_await(scheduler, job);
    core_resume_job(&scheduler->core, placed);
    text_free(&labels);
    message_free(stored);
    return STATUS_OK;
}

/* A database that was restored from a backup would give out ids that already have results folders. */
static enum status report_unknown_results(struct scheduler *scheduler, struct error *err)
{
    struct strings ids = {0};
    folder_list(scheduler->job_folders, "+([0-9])", &ids);
    int64_t last_known = 0, last = ids.count > 0 ? strtoll(ids.items[ids.count - 1], NULL, 10) : 0;
    strings_free(&ids);

    enum status status = store_read_last_id(scheduler->store, &last_known, err);
    if (status != STATUS_OK || last <= last_known || last >= UINT32_MAX)
        return status;
    scheduler_log(scheduler,
                  STORE_FILE_NAME
                  " is older than %s, and does not know jobs %lld to %lld; their results stay there",
                  scheduler->job_folders, (long long)last_known + 1, (long long)last);
    return store_skip_ids(scheduler->store, (uint32_t)last, err);
}

enum status persistence_restore(struct scheduler *scheduler, struct error *err)
{
    enum status status = report_unknown_results(scheduler, err);
    if (status == STATUS_OK)
        status = owners_restore(scheduler, err);
    if (status == STATUS_OK)
        status = store_read_nodes(scheduler->store, restore_node, scheduler, err);
    return status == STATUS_OK ? store_read_live_jobs(scheduler->store, restore_job, scheduler, err) : status;
}
