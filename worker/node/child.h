/* One actor's process, with its process group and its output. Loop thread only. */
#pragma once

#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "worker/node/agent.h"

#include <sys/types.h>

struct child {
    struct child *next;
    struct loop *loop;
    ActorId id;
    pid_t pid;

    int output;          /* non-blocking */
    struct watch *watch; /* NULL while the output is not being read */
    bool output_ended;

    bool told_to_stop, killed;
    struct timer grace;
    void *owner;
};

/* On success the caller owns *out, and calls child_reap once its process has exited. */
enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        struct child **out, struct error *err);

/* SIGTERM now, and SIGKILL for its whole group after `grace_ms`. A second call can only hasten that. */
void child_stop(struct child *child, int64_t grace_ms);

/* Kills what is left of its group, and collects its status. Says what went wrong, or nothing if it
 * ended because it was told to. */
struct phrase child_reap(struct child *child);

void child_destroy(struct child *child);
