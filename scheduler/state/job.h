/* What the scheduler knows of a live job and its workers, beyond what the core needs. */
#pragma once

#include "scheduler/state/link.h"
#include "scheduler/state/state.h"
#include "scheduler/storage/checkpoint_dir.h"
#include "scheduler/storage/job_files.h"
#include "scheduler/storage/results.h"

struct worker {
    uint32_t id;
    int64_t pid;
    uint64_t attach_call; /* the identity of the one that its program made; 0 until then */
    struct link *link;    /* NULL while it is not connected */
    Endpoint *endpoint;   /* a training worker's */
    char *failure;        /* what its program has said that it exits with, before attaching; or NULL */
    char *address;        /* any other actor's */

    /* Its numbered reports. Those between these two numbers wait in the job's I/O queue. */
    uint64_t acknowledged, received;
    size_t queued_bytes;

    /* From its latest heartbeat. */
    char *stuck; /* NULL unless it is */
    ProfileRecord *profile;
    uint64_t progress;

    /* For failure.h. Times are Unix microseconds by its node's clock, and 0 until there is one. */
    struct text last_output[2]; /* the ends of its stdout and stderr */
    int64_t traceback_at, ended_at;
    int exit_code;
};

struct job {
    uint32_t id, owner;
    Submission *submission;
    struct results results;
    struct checkpoint_dir checkpoints;
    struct job_files files; /* belongs to whoever has the turn in the job's I/O queue */
    struct worker **workers;
    size_t worker_count;
    struct subscriber *subscribers;

    double submitted, started; /* Unix seconds */
    uint32_t port;             /* a command's MASTER_PORT */
    char *pins;                /* the versions that first met its requirements; NULL until some have */
    int stop_signal;           /* that cancelled a command; 0 for the usual one */
    bool is_unstored;
    char *write_error; /* the first write of its results that failed */

    /* Its running time, in seconds: that of earlier starts, and when this one was, or 0. */
    double ran_for, running_since;
    bool is_timed; /* it is in the scheduler's list, or has reached its limit */

    /* See driver/dependencies.h. */
    struct id_list dependents;
    size_t awaited;

    /* See failure.h. */
    FailureInfo *failure; /* NULL until it has had one */
    uint32_t failed_worker, failed_attempt;
    bool has_lost_node; /* that is the failure */

    /* Its end: see driver/finalize.h. */
    enum job_state live_state; /* the latest before that, which clients are shown until it is finalized */
    bool is_end_recorded;      /* its results are complete, so its end may be stored */
    JobUpdate *stored_end;

    /* In training. */
    MembershipRecord *membership;        /* of the generation that is forming */
    bool was_requeued, was_voided;       /* since its latest GroupReady; the second by STATUS_REJOIN */
    char *data;                          /* the data's digests, from its first GroupReady; NULL until then */
    uint64_t fingerprint;                /* from that too */
    int checkpoint_lock;                 /* on the folder of its checkpoints, or -1 */
    int64_t fetched_step, fetched_until; /* that checkpoint is being fetched, and is not pruned until then */
};

/* Takes the submission, whose owner must exist. The caller owns the job, and nobody finds it, until job_add.
 */
struct job *job_create(const struct scheduler *scheduler, uint32_t id, Submission *submission);
void job_add(struct scheduler *scheduler, struct job *job);

/* A job that has been added is never destroyed while someone else has the turn in its I/O queue. */
void job_destroy(struct scheduler *scheduler, struct job *job);

/* Makes its results folder, with the files and checkpoints of any job that it resumes. Before job_add,
 * this may run on an I/O thread. */
enum status job_create_results(const struct scheduler *scheduler, struct job *job, struct error *err);

/* Each is NULL unless it is live. An actor loses its name as soon as it is told to end. */
struct job *job_find(const struct scheduler *scheduler, uint32_t id);
struct job *job_find_actor(const struct scheduler *scheduler, uint32_t owner, const char *name);
struct worker *worker_find(struct scheduler *scheduler, uint32_t job_id, uint32_t id);

/* As worker_find, but also one that the core has just let go. NULL if nothing was noted of it. */
struct worker *job_worker(const struct job *job, uint32_t id);

/* Frees the workers that the core no longer has, and cuts their links. With no `placed`, all of them. */
void job_drop_workers(struct job *job, const struct core_job *placed);

/* Takes the outcome of a write to the job's results, and returns whether it succeeded. A failure fails the
 * job before the next event. */
bool job_check_write(struct scheduler *scheduler, struct job *job, enum status status,
                     const struct error *err);

/* In place of job_create_results, for a job that continues an earlier start. It goes on from that one's
 * newest checkpoint, as after a rollback. */
enum status job_continue_results(struct job *job, struct error *err);

/* Or of a placement group. */
static inline bool submission_is_of_actor(const Submission *submission)
{
    return submission->kind == JOB_KIND__ACTOR || submission->kind == JOB_KIND__GROUP;
}

/* Whether its workers run a command, whose program may have attached since. */
static inline bool job_is_command(const struct job *job)
{
    return job->submission->spec->n_command > 0;
}

static inline bool job_has_stderr(const struct job *job)
{
    return job_is_command(job) || job->submission->spec->python_actor;
}

/* Whether its output goes straight to the caller of `troupe run`, and so none may be dropped. */
static inline bool job_passes_output(const struct scheduler *scheduler, const struct job *job)
{
    return scheduler->private_results && job_is_command(job);
}
