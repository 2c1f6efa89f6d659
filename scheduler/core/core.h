/* The scheduler's decisions: a function from an event to effects. It has no clock, socket or lock, so any
 * order of failures can be played to it in a test. No event but a tick costs more as nodes or jobs are added.
 *
 * Everything that takes resources is a job: training, a command, an actor, or a placement group, whose
 * workers are seats with no process. A job frees its resources, and ends, only when its processes are gone.
 * A command becomes training when its program attaches. Events about what has ended are ignored. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CORE_STARTUP_MS = 30000,     /* the least time that a new process has to be heard */
    CORE_NODE_SILENCE_MS = 3000, /* three heartbeats, after which a node gets no new work */
    CORE_NODE_TIMEOUT_MS = 10000,
    CORE_RECONNECT_MS = 1000, /* that a node has to come back once its connection has closed */

    /* Deaths this close together are one failure, and a broken group waits this long to learn who died. */
    CORE_FAILURE_WINDOW_MS = 1000,

    /* From SIGTERM to SIGKILL. */
    CORE_FAILURE_GRACE_MS = 1000,
    CORE_SUCCESS_GRACE_MS = 10000,
    CORE_UNTIL_STALLED = INT32_MAX, /* the core kills it once its job has made no progress for a while */

    CORE_REQUEUE_STALL_MS = 300000, /* that while is at least this for a job that is requeued */

    CORE_UNKILLABLE_MS = 60000, /* after SIGKILL, by which a process is given up, and its node avoided */

    CORE_MAX_WORKERS = 1024,
    CORE_RESERVATIONS = 4,               /* queued jobs that are protected from backfill at one time */
    CORE_EXCLUSIVE_MS = 6 * 3600 * 1000, /* for which no other owner's job passes such a one */

    CORE_MAX_GPUS = 64,    /* of a node */
    CORE_WHOLE_GPU = 1000, /* shares of a GPU are counted in thousandths */
};

#define CORE_NO_LIMIT INT64_MAX

/* A count of CPUs that is a double is a multiple of this, so that sums are exact. */
#define CORE_CPU_UNIT 0x1p-20

/* The values of these enums are stored: add at the end. */
enum job_state { JOB_QUEUED, JOB_RUNNING, JOB_SUCCEEDED, JOB_FAILED, JOB_CANCELLED };
enum job_kind { KIND_TRAINING, KIND_COMMAND, KIND_ACTOR, KIND_GROUP };
enum worker_state {
    WORKER_RESERVED, /* no process: a group's seat, or a command's rank until rank 0 has found a port */
    WORKER_SPAWNED,  /* its node has been told to start it */
    WORKER_STARTED,  /* it has a process, and if it is an actor it is getting ready */
    WORKER_READY,    /* it has answered its first call */
    WORKER_STOPPING, /* it no longer counts, but still holds its resources */
};

enum strategy { STRATEGY_PACK, STRATEGY_SPREAD, STRATEGY_STRICT_PACK, STRATEGY_STRICT_SPREAD };

/* A training job's executors prepare once. In each generation all listen, and then all train. */
enum call { CALL_PREPARE = 1, CALL_LISTEN, CALL_TRAIN };
enum group_phase { GROUP_BROKEN, GROUP_LISTENING, GROUP_FORMING, GROUP_TRAINING, GROUP_FINISHING };

/* What a worker does while it shows no progress. It waits if it is in a collective, or has no call in hand.
 */
enum activity {
    ACTIVITY_UNKNOWN,
    ACTIVITY_IDLE,
    ACTIVITY_COMPUTING,
    ACTIVITY_TRANSFERRING,
    ACTIVITY_WAITING,
    ACTIVITY_DONE, /* it waits only for the others to finish */
};

/* Since a worker started, without its waits for others. */
struct work_done {
    int64_t steps, passes;
    double seconds;
};

struct demand {
    enum job_kind kind;
    uint32_t min_workers, max_workers;
    double cpus; /* each */
    uint32_t gpus;
    enum strategy strategy;
    const char *labels; /* "key=value\n" for each; may be NULL */
    int64_t priority, timeout_ms, stop_timeout_ms;
    int64_t stall_timeout_ms; /* 0 if no worker is ever taken for stalled */
    double straggler_ratio;   /* 0 if none is ever taken for a straggler */
    uint32_t max_restarts;
    uint32_t group;    /* the job in whose seats an actor sits, or 0 */
    bool has_programs; /* it is training, and began as a command */

    int64_t memory;     /* each, in bytes */
    uint32_t gpu_share; /* if it is not 0, each has only that much of its one GPU */
    uint32_t owner;
    uint32_t array, max_running; /* at most so many jobs of that array run at once; 0 for any number */
    bool is_held;                /* it is not placed until EVENT_JOB_RELEASED */

    uint32_t seat;     /* of its group, counted from 1; 0 for any */
    bool spares_nodes; /* its crashes say nothing of its node, since it runs whatever it is sent */
};

struct resources {
    double cpus;
    int64_t gpu_shares, memory;
};

struct owner_limits {
    int64_t cpus, gpu_shares; /* that its jobs may hold together, or CORE_NO_LIMIT */
    double weight;            /* its fair share is in proportion to this */
};

struct event {
    enum event_kind {
        EVENT_TICK,
        EVENT_OWNER_LIMITED, /* owner; limits */
        EVENT_NODE_JOINED,   /* node: a new one is the next number; text: its name; its resources; labels */
        EVENT_NODE_HEARD,    /* node */
        EVENT_NODE_DISCONNECTED, /* node */
        EVENT_NODE_LOST,         /* node */
        EVENT_NODE_DRAINED,      /* node; number: an enum drain */
        EVENT_NODE_CLEARED,      /* node: its failures are forgotten */
        EVENT_JOB_SUBMITTED,     /* job: a new id, above 0; demand; number: how many more like it follow */
        EVENT_JOB_RELEASED,      /* job; number: as before; text: why it fails instead, or NULL */
        EVENT_JOB_CANCELLED,     /* job; text: why; number: the grace, or if negative the job's own */
        EVENT_JOB_WRITE_FAILED,  /* job; text: which of its results could not be stored */
        EVENT_JOB_REFUSED,       /* job; text: what is wrong with its keys */
        EVENT_JOB_SCALED,        /* job; number: workers, within its range */
        EVENT_JOB_FORMED,        /* job; generation */
        EVENT_JOB_STEPPED,       /* job; number: the step */
        EVENT_CPUS_RELEASED,     /* job: an actor's process goes on without them */
        EVENT_CPUS_WANTED,       /* job: it takes them again; number: 1 even if they are not free */
        EVENT_WORKER_STARTED,    /* job, worker */
        EVENT_WORKER_ATTACHED,   /* job, worker: a command's program has; demand; or text: why it may not */
        EVENT_WORKER_CONNECTED,  /* job, worker: its stream has, perhaps again */
        EVENT_WORKER_HEARD,      /* job, worker; number: 1 if it has made progress; activity; work */
        EVENT_WORKER_REPLIED,    /* job, worker; call, generation; status; text: the error */
        EVENT_WORKER_ENDED,      /* job, worker; text: the failure, or empty; number: exit code */
        EVENT_WORKER_FINISHED,   /* job, worker: a command has succeeded, without being told to stop */
        EVENT_WORKER_EXITED,     /* as ENDED, and its descendants are gone and its files returned */
    } kind;
    int64_t now; /* milliseconds; never goes back */
    uint32_t node, job, worker, gpus, owner;
    const char *text, *labels; /* borrowed for the step */
    enum status status;
    enum call call;
    bool owes_files;         /* when a worker has ended or finished */
    bool owes_checkpoint;    /* when a worker has ended */
    bool has_error;          /* when a worker has ended: the text says why, and nothing is lost by a retry */
    bool is_main;            /* when a program replies to `train`: it has run the program's end */
    bool has_queued_reports; /* when a worker is heard: they wait behind the scheduler's own writes */
    enum activity activity;
    struct work_done work;
    const uint32_t *unreachable; /* when a worker replies: the ranks that it could not connect with */
    size_t unreachable_count;
    uint64_t generation;
    int64_t cpus, memory, number;
    struct demand demand;
    struct owner_limits limits;
};

/* How a command's attempt differs from the one before. At least one holds. */
enum { ATTEMPT_RESTARTED = 1, ATTEMPT_MOVED = 2, ATTEMPT_RESIZED = 4 };

struct effect {
    enum effect_kind {
        EFFECT_CHANGED,      /* job: store it before carrying out any other effect */
        EFFECT_SPAWN,        /* job, worker */
        EFFECT_STOP,         /* job, worker, node; number: the grace */
        EFFECT_CALL,         /* job, worker, call */
        EFFECT_STOP_REQUEST, /* job, worker: tell it the job's `paused` and `aborted` */
        EFFECT_DUMP_STACK,   /* job, worker: it has stalled */
        EFFECT_AVOID,        /* node; job, or 0 for all of them; number: for how long */
        EFFECT_ENDED,        /* job: the caller then calls core_forget */
        EFFECT_DROP_NODE,    /* node: it counts as lost; text: how */
        EFFECT_FAILED, /* job, worker, rank, node; text: how; number: 1 if the job was stopping by then */
        EFFECT_NEW_ATTEMPT, /* job: a command is started again; number: its ATTEMPT_ flags */
    } kind;
    uint32_t node, job, worker, rank;
    enum call call;
    int64_t number;
    char *text;
};

struct effects {
    struct effect *items;
    size_t count;
};

enum drain { DRAIN_NONE, DRAIN_ASKED, DRAIN_SHUTDOWN };

/* A node's recent failures, in one job or in all. */
struct failure_record {
    char *cause;                  /* of the latest; NULL if there has been none */
    uint32_t failures, back_offs; /* since the node last proved healthy */
    int64_t failed_at, back_off_ms;
    int64_t avoided_until; /* no worker is placed there until then; 0 once that has passed */
};

/* A node on which workers of a job have failed. */
struct suspect {
    uint32_t node;
    struct failure_record record;
    uint64_t placements; /* as of the latest failure: workers up to that serial may have shared in it */

    /* The latest error that a worker reported there, or NULL. */
    char *error;
    int64_t error_step;
    bool was_early; /* it came before the worker had trained for long */
    bool was_main;  /* it came from rank 0 of a group */
};

struct core_node {
    char *name, *labels;
    enum { NODE_UP, NODE_SILENT, NODE_DISCONNECTED, NODE_LOST } state;
    enum drain drain;
    int64_t cpus, memory, free_memory;
    double free_cpus;         /* below 0 while it is oversubscribed */
    int64_t heard;            /* when it last sent anything */
    uint64_t gpus, free_gpus; /* a bit for each; one is free if none of it is taken */
    int16_t taken_shares[CORE_MAX_GPUS];
    uint64_t faulty_gpus; /* a worker has had a device fault on each, so they are given out last */
    struct core_worker *workers;
    struct failure_record record; /* which counts jobs */
    uint32_t failed_array;        /* that the latest of those was in, or 0 */
    uint32_t mark;                /* scratch, and 0 between events */
};

struct core_worker {
    struct core_job *job;
    uint32_t id; /* no other worker of its job ever has it */
    uint32_t rank, node;
    uint64_t gpus; /* a bit for each of its node's that is its own, or that it has a share of */
    enum worker_state state;
    bool has_ended;  /* its process has, but what that left may still be running */
    bool owes_files; /* and its node is yet to return what it wrote */
    bool is_added;   /* a command has grown onto its node in this attempt */
    bool has_error;  /* it ended with one, as in the event */
    bool has_released_cpus;
    int64_t placed_at, heard, grace_ms, stopped_at;
    uint64_t serial;                     /* the value of `placements` when it was placed */
    struct core_worker *next, *previous; /* on its node */

    /* In training. */
    bool is_leaving;                          /* it should hand its shards over and go */
    bool is_member;                           /* of the latest generation, perhaps as a leaver */
    bool may_hold_state;                      /* it has been a member of some generation */
    bool is_listen_pending, is_train_pending; /* it has been called, and has not replied */
    bool has_entered;                         /* a generation that it was in has formed */
    bool owes_checkpoint; /* it has ended, and its node is yet to return its part of one */
    int64_t entered_step;

    /* Its health: see stalls.c, partitions.c and stragglers.c. */
    int64_t progressed_at, moved_at, active_at; /* each sign includes those before it */
    bool is_waiting;
    bool is_late;          /* it takes so long to get ready that no generation waits for it */
    uint32_t *unreachable; /* ranks, in the latest generation */
    size_t unreachable_count;
    bool has_lost_peers; /* that were then evicted, since its latest group formed */
    struct work_done work, earlier_work;
    uint32_t slow_periods;

    /* Of a program. */
    bool has_attached; /* or has tried. Until then it sends no heartbeats, and only a signal can stop it. */
    bool is_done;      /* it has replied that training is over, and exits by itself */
    bool is_main;      /* it said then that it has run the program's end */

    /* For an actor in a placement group, its seat. For a seat, what its actors leave free. */
    struct core_worker *seat;
    double free_cpus;
    uint64_t free_gpus;
};

struct core_job {
    uint32_t id;
    enum job_state state;
    struct demand demand;
    uint32_t target; /* the workers that it would like */
    struct core_worker **workers;
    size_t worker_count;
    uint32_t next_worker;

    /* Once it is stopping, it will end as `ending` says, or with JOB_QUEUED wait to be placed again. */
    bool is_stopping;
    enum job_state ending;
    enum status status;
    char *error; /* NULL on success */
    int exit_code;

    /* Failures. */
    char *cause; /* of the latest change of workers; NULL at the start */
    uint32_t failures, restarts;
    int64_t step, furthest_step, failed_at;
    uint64_t placements_at_failure;
    struct suspect *suspects;
    size_t suspect_count;

    /* Of a command's latest start. */
    uint32_t attempt;       /* which stays the job's one attempt once it trains */
    uint32_t finished;      /* ranks */
    bool is_growing;        /* it is stopping, to start again with more ranks */
    bool has_failed_rank;   /* and is stopping for that reason */
    uint32_t *former_nodes; /* by their lowest rank; once it trains, in its latest generation */
    size_t former_node_count;
    uint32_t restarts_at_launch;

    /* Of a command's attempts so far. `restarts` has those that followed a failure. */
    uint32_t other_restarts, moves, resizes;

    /* In training. `generation` is the latest begun. `trained` is the latest that was told to train, and
     * reports from earlier ones are dropped. */
    enum group_phase phase;
    uint64_t generation, trained, paused, aborted;
    uint32_t world_size, leavers;
    bool has_formed;
    char *break_reason; /* how the group broke, while nobody is known to have died */
    char *cancellation; /* why it will be cancelled, once its group has formed again */
    int64_t broken_at, progressed_at;
    int64_t moved_at;     /* when a worker last made progress, or moved data */
    int64_t startup_ms;   /* the longest that a worker has taken to get ready */
    int64_t period_began; /* over which its workers' speeds are compared */

    /* Of programs. */
    bool has_run_end; /* the main one has exited with success */
    bool repeats_end; /* it was lost before that, so the job now has one worker, to run the end again */

    /* The core's own. */
    struct shape *shape;
    struct queue *queue;
    struct job_array *array;                               /* NULL unless that limits it */
    struct core_job *before, *after;                       /* in its queue, or among its group's actors */
    struct core_job *actors;                               /* a group's */
    size_t below_target_at, preemptible_at, suspicious_at; /* its place in those lists, plus 1 */
    bool is_changed, is_unreconciled;
};

struct job_list {
    struct core_job **items;
    size_t count;
};

/* See fair_share.c and limits.c. */
struct core_owner {
    struct owner_limits limits;
    struct resources held;
    double recent_usage; /* in seconds of the whole cluster, of which older ones count for less */
    double load;         /* the owner with the least goes first */

    struct core_job *limited; /* the first of its jobs that wait only for its limits; or NULL */
    uint64_t limited_since;   /* its workers with a higher serial have passed that job, */
    struct resources passed;  /* and hold this */
};

/* Zeroed, it is an empty cluster. Others may read the nodes, and jobs and owners through the functions
 * below. */
struct core {
    struct core_node *nodes;
    size_t node_count;
    struct core_job **jobs; /* by id, from `first_job` on */
    size_t job_count;
    uint32_t first_job;
    struct core_owner *owners;
    size_t owner_count;
    struct job_array **arrays;
    size_t array_count;
    struct resources total; /* of the nodes that are not lost */
    int64_t accounted_at;   /* up to when owners have been charged */

    struct shape **shapes;
    size_t shape_count;
    struct queue **queues;
    size_t queue_count;
    struct reservation *reservations[CORE_RESERVATIONS];
    struct job_list below_target; /* running, with fewer workers than their target */
    struct job_list preemptible;  /* running, and able to free resources: training, and elastic commands */
    struct job_list suspicious;   /* with a suspect that has not proved healthy since */
    struct job_list restored;     /* after a restart, to be reconciled at the next event */
    uint64_t placements, passes;  /* so far: workers placed, and passes over the queues */
    bool needs_pass;
};

/* The caller calls effects_free. */
struct effects core_step(struct core *core, const struct event *event);
void effects_free(struct effects *effects);

/* Any number is an owner, which at first has no limits. Borrowed until one with a higher number is used. */
struct core_owner *core_owner(struct core *core, uint32_t owner);

/* How much of the cluster it has had lately, from 0 to 1. */
double core_recent_share(const struct core_owner *owner);

/* NULL unless it is there. */
struct core_job *core_job(const struct core *core, uint32_t id);
struct core_worker *core_worker(const struct core_job *job, uint32_t id);
struct suspect *core_suspect(const struct core_job *job, uint32_t node);

void core_forget(struct core *core, uint32_t id);
void core_free(struct core *core);

/* Whether it waits, and would not fit even with nothing else running. */
bool core_job_needs_more_nodes(const struct core_job *job);

/* How many actors with that demand could be placed now. Their group, if they have one, must be there. */
int64_t core_count_room(struct core *core, const struct demand *demand);

/* Appends why the job waits, for all its workers or for some; nothing if it does not. */
void core_explain(const struct core *core, const struct core_job *job, struct text *out);

/* After a restart, and before any event: each node, then each job in order. The caller sets the job's stored
 * fields, adds its workers and sets theirs, then resumes it. It sets owners' limits and usage itself. */
void core_restore_node(struct core *core, const struct event *joined, enum drain drain, bool is_lost);
struct core_job *core_restore_job(struct core *core, uint32_t id, const struct demand *demand);
struct core_worker *core_restore_worker(struct core *core, struct core_job *job, uint32_t node, uint64_t gpus,
                                        struct core_worker *seat);
void core_resume_job(struct core *core, struct core_job *job);

/* What each of its workers takes. */
static inline struct resources demand_resources(const struct demand *demand)
{
    return (struct resources){demand->cpus,
                              demand->gpu_share ? demand->gpu_share : (int64_t)demand->gpus * CORE_WHOLE_GPU,
                              demand->memory};
}

static inline struct resources worker_resources(const struct core_worker *worker)
{
    struct resources held = demand_resources(&worker->job->demand);
    held.cpus = worker->has_released_cpus ? 0 : held.cpus;
    return held;
}

static inline double seconds_avoided(const struct failure_record *record, int64_t now)
{
    return record->avoided_until > now ? (double)(record->avoided_until - now) / 1e3 : 0;
}

static inline bool job_has_ended(const struct core_job *job)
{
    return job->state > JOB_RUNNING;
}

static inline bool worker_stays(const struct core_worker *worker)
{
    return worker->state != WORKER_STOPPING && !worker->is_leaving;
}

/* A command's or an actor's workers start together, with ids in the order of their ranks. Training has one
 * attempt, whose workers come and go. */
static inline uint32_t worker_attempt(const struct core_worker *worker)
{
    return worker->job->demand.kind == KIND_TRAINING ? worker->job->attempt : worker->id - worker->rank;
}

static inline bool job_runs_command(const struct core_job *job)
{
    return job->demand.kind == KIND_COMMAND || job->demand.has_programs;
}

/* Such a program is told to stop over its stream. A signal would also reach a shell around it, and the
 * processes that load its data. */
static inline bool worker_takes_stop_order(const struct core_worker *worker)
{
    return worker->has_attached && !worker->is_done;
}

/* Before a program attaches and after it is done, only its node reports on it. */
static inline bool worker_sends_heartbeats(const struct core_worker *worker)
{
    return (worker->state == WORKER_STARTED || worker->state == WORKER_READY) &&
           (!worker->job->demand.has_programs || worker_takes_stop_order(worker));
}

const char *job_state_name(enum job_state state);
