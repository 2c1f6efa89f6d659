/* The agent's record of each worker on this node. A worker waits for its working directory, runs, waits until
 * its files are written back, and is forgotten once the scheduler has acknowledged its exit. Agent's thread
 * only. */
#pragma once

#include "worker/node/child.h"
#include "worker/node/output_pipe.h"

struct worker_handle {
    struct worker_handle *next;
    struct agent *agent;
    SpawnOrder *order;
    enum { WORKER_STARTING, WORKER_RUNNING, WORKER_EXITING, WORKER_EXITED } state;
    struct working_dir *dir; /* while the worker counts among its users */
    bool has_ended;          /* its ActorEnd has been sent */
    bool is_closing_dir;

    struct child *child;
    struct output_pipe outputs[2]; /* as the child's */
    uint64_t exit_report;
};

struct agent {
    const struct agent_settings *settings;
    struct loop *loop;
    struct reliable_stream *scheduler; /* NULL once we are shutting down */
    struct worker_handle *workers;
    struct dir_settings dir_settings; /* without a work folder if the scheduler is private */
    struct working_dir *dirs;
    struct memory_monitor memory_monitor;
};

void worker_handle_spawn(struct agent *agent, const SpawnOrder *order);
void worker_handle_stop(struct worker_handle *worker, int signal, int64_t grace_ms);
struct worker_handle *worker_handle_find(const struct agent *agent, const ActorId *id);

/* Takes note of the processes that have ended, and reaps the supervisors that have exited. */
void worker_handles_reap(struct agent *agent);

/* Moves each worker on as far as it can go now. Call it whenever the stream may have drained, or a wait may
 * be over. */
void worker_handles_advance(struct agent *agent);

void worker_handles_forget(struct agent *agent, uint64_t acknowledged);

/* Removes the working directories that have been idle for that long. */
void worker_handles_remove_idle_dirs(struct agent *agent, int64_t idle_ms);

/* Call it once their processes are gone. */
void worker_handles_free(struct agent *agent);
