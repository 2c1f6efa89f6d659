/* What surrounds the core: it turns messages into events, stores what the core decides, and carries that out.
 * One thread. */
#pragma once

#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"
#include "scheduler/core/core.h"
#include "scheduler/identity.h"
#include "scheduler/job_files.h"
#include "scheduler/results.h"

enum { MOST_LIVE_JOBS = 100000, MOST_ENDED_JOBS = 10000 };

/* What the core need not know of a node (its site), a worker and a job. */
struct site {
    NodeHello *hello;
    struct link *link;
    uint64_t acknowledged;
};

struct worker {
    uint32_t id;
    int64_t pid;
    struct link *link;
    uint64_t acknowledged;
    Endpoint *endpoint;     /* an executor's */
    char *address;          /* any other actor's */
    char *stuck;            /* NULL unless it is */
    ProfileRecord *profile; /* from its latest heartbeat */
    uint64_t progress;      /* the same */
};

struct job {
    uint32_t id;
    Submission *submission;
    struct results results;
    struct job_files files;
    struct worker **workers;
    size_t worker_count;
    struct follower *followers;

    double submitted, started; /* Unix seconds */
    uint32_t port;             /* a command's MASTER_PORT */
    bool was_requeued;         /* since its latest Formation */
    int stop_signal;           /* that cancelled a command; 0 for the usual one */
    char *data;                /* as its first Formation had it; NULL until then */
    bool is_unstored;

    MembershipRecord *membership;        /* of the generation that is forming */
    int checkpoint_lock;                 /* on the folder of its checkpoints, or -1 */
    int64_t fetched_step, fetched_until; /* that checkpoint is being fetched, and stays until then */
    char *fault;                         /* that the core is yet to be told of */
};

/* A node's or an actor's line. It is cut when what it belongs to is gone, or has a newer one. */
struct link {
    struct scheduler *scheduler;
    struct stream *stream;
    enum { LINK_NEW, LINK_ATTACHED, LINK_CUT } state;
    uint32_t node, job, worker;
};

struct id_list {
    uint32_t *items;
    size_t count;
};

struct scheduler {
    struct loop *loop;
    struct core core;
    int64_t now;
    struct store *store;
    struct identity identity;
    const char *private_results; /* set if it serves one `troupe run`: the folder for its job */
    char *job_folders, *uploads;
    bool is_closing;

    struct site *nodes; /* as the core's */
    struct job **jobs;  /* by id; NULL once it has ended */
    size_t job_capacity, live_jobs;
    struct id_list unstored, faulted;
    struct error store_failure; /* while any is unstored */
    struct owner *owners;
    size_t owner_count;
};

/* driver.c */
void scheduler_decide(struct scheduler *scheduler, struct event event);
void scheduler_say(const struct scheduler *scheduler, const char *format, ...)
    PRINTF_LIKE(2); /* in its own log */

/* NULL unless it lives. */
struct job *scheduler_job(const struct scheduler *scheduler, uint32_t id);
struct worker *scheduler_worker(struct scheduler *scheduler, uint32_t job, uint32_t id);

struct job *job_create(struct scheduler *scheduler, uint32_t id, Submission *submission); /* which it takes */
enum status job_create_results(struct scheduler *scheduler, struct job *job, struct error *err);
void job_destroy(struct scheduler *scheduler, struct job *job);
char *job_folder(const struct scheduler *scheduler, uint32_t id); /* the caller frees it */

/* A write of the job's results that failed fails the job, at the next event. Returns whether it succeeded. */
bool job_wrote(struct scheduler *scheduler, struct job *job, enum status status, const struct error *err);
bool job_record(struct scheduler *scheduler, struct job *job, Record *const *records, size_t count);
void job_log(struct scheduler *scheduler, struct job *job, uint32_t journal, ProtobufCBinaryData text);
void job_note(struct scheduler *scheduler, struct job *job, uint32_t rank,
              const char *what); /* in that rank's log */

/* Accepts NULL, and leaves it so. */
void link_cut(struct link **link, enum status status, const char *why);

/* Whether its output goes straight to the caller of `troupe run`, and so none may be dropped. */
static inline bool job_passes_output(const struct scheduler *scheduler, const struct job *job)
{
    return scheduler->private_results && job->submission->kind == JOB_KIND__COMMAND;
}

/* ledger.c: jobs and nodes, to the store and back. */
enum status ledger_flush(struct scheduler *scheduler, struct error *err); /* the jobs that are unstored */
enum status ledger_restore(struct scheduler *scheduler, struct error *err);

/* retention.c */
void retention_sweep(struct scheduler *scheduler);
char *
retention_warning(const struct scheduler *scheduler); /* NULL unless room is short; the caller frees it */
void retention_advise(const struct scheduler *scheduler, struct error *err); /* adds that */

/* admission.c. Takes the submission. A receipt with no job lists the files that are missing. */
enum status admit(struct scheduler *scheduler, Submission *submission, Receipt *receipt, struct error *err);
struct job *find_actor(const struct scheduler *scheduler, const char *name);

/* `labels` holds those of the result, and the caller frees it. */
struct demand demand_of(const Submission *submission, struct text *labels);
void join_labels(char *const *labels, size_t count, struct text *out);

/* info.c. The caller calls message_free on each result. */
JobNews *job_describe(struct scheduler *scheduler, struct job *job);
NodeInfo *node_describe_room(const struct scheduler *scheduler, uint32_t index);
enum status job_look_up(struct scheduler *scheduler, uint32_t id, JobNews **out,
                        struct error *err); /* live or ended */
bool info_is_of_actor(const JobInfo *info); /* or of a placement group */

/* orders.c */
void order_spawn(struct scheduler *scheduler, const struct core_worker *worker);
void order_stop(struct scheduler *scheduler, uint32_t node, uint32_t job, uint32_t worker, int64_t grace_ms);
void order_call(struct scheduler *scheduler, const struct core_worker *worker, enum call which);
void order_stop_request(struct scheduler *scheduler, const struct core_worker *worker);
const char *choose_backend(const struct scheduler *scheduler, const struct core_job *job, uint32_t ranks);

/* The members of its latest generation, by rank; some may be NULL. The caller frees the list. */
const struct core_worker **members_of(const struct core_job *job);

/* An ActorCall's id. */
enum { CALLS_PER_GENERATION = 4 };

/* membership.c */
void membership_prepare(struct scheduler *scheduler, struct job *job); /* when all have listened */
void membership_formed(struct scheduler *scheduler, struct job *job, const GroupReady *group_ready);

/* checkpoint_dir.c. The caller frees each path. */
char *checkpoints_folder(const struct job *job);
char *checkpoints_saved_weights(const struct job *job); /* the folder of those that callbacks have saved */
bool checkpoint_is_whole(const char *path);

/* Refuses a folder of another run's checkpoints, and finds the step of a job that resumes another by its id.
 */
enum status checkpoints_admit(const struct scheduler *scheduler, JobSpec *spec, struct error *err);

/* Has checkpoint.dir to itself until *lock, unless that is -1, is closed. */
enum status checkpoints_claim(const Submission *submission, bool is_new, int *lock, struct error *err);
enum status checkpoints_check_claim(const struct job *job, struct error *err);
struct phrase checkpoints_claim_of(const Submission *submission); /* empty without a checkpoint.dir */

/* Under `troupe run`, so that no other run takes the results' checkpoints/ for its checkpoint.dir. */
void checkpoints_lock_results(struct job *job);

/* Once it has ended, so that nobody takes a later job's checkpoints for its own. */
void checkpoints_note_last(const struct job *job);

/* Gives a new job the checkpoints that it resumes from. */
enum status checkpoints_open(const struct scheduler *scheduler, const struct job *job, struct error *err);

/* checkpoints.c */
enum status checkpoints_take_chunk(const struct job *job, uint32_t worker, const FileChunk *chunk,
                                   struct error *err); /* whose name begins with OUTPUT_CHECKPOINTS */
void checkpoints_take_part(struct scheduler *scheduler, struct job *job, const CheckpointPart *part);
enum status checkpoints_keep_weights(const struct job *job, const char *name,
                                     struct error *err); /* later ones hold that file of the results */
void checkpoints_finish(const struct job *job);

/* nodes.c */
uint32_t find_node(const struct scheduler *scheduler,
                   const char *name); /* the count of nodes if there is none */
struct event node_adopt_hello(struct scheduler *scheduler, const NodeHello *given,
                              struct text *labels); /* its joining */
enum status node_drain(struct scheduler *scheduler, uint32_t node, enum drain drain, struct error *err);
void node_drop(struct scheduler *scheduler, uint32_t node);
void node_acknowledge(struct scheduler *scheduler, uint32_t node);

/* followers.c */
void followers_feed(struct job *job, uint32_t journal);
uint64_t followers_offset(const struct job *job, uint32_t journal); /* of the first, or 0 if there is none */
bool followers_are_behind(const struct job *job);                   /* by much, or there is none */
void followers_locate(struct job *job);
void followers_end(struct job *job, const JobNews *news);

/* owners.c */
void owners_expect(struct scheduler *scheduler, uint64_t id);
void owners_tick(struct scheduler *scheduler);

/* The routes. `detail` is a unary one's. */
struct unary {
    enum status (*serve)(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err);
};
extern const struct unary unary_jobs, unary_nodes, unary_cancel, unary_scale, unary_drain;
extern const struct unary unary_list, unary_mark_fetched, unary_remove;

void accept_unary(void *context, struct stream *stream, const void *detail);
void accept_submit(void *context, struct stream *stream, const void *detail);
void accept_watch(void *context, struct stream *stream, const void *detail);
void accept_locate(void *context, struct stream *stream, const void *detail);
void accept_upload(void *context, struct stream *stream, const void *detail);
void accept_return(void *context, struct stream *stream, const void *detail);
void accept_fetch(void *context, struct stream *stream, const void *detail);
void accept_owner(void *context, struct stream *stream, const void *detail);
void accept_node(void *context, struct stream *stream, const void *detail);
void accept_actor(void *context, struct stream *stream, const void *detail);
