/* One worker's process, with its keeper and its output. */
#pragma once

#include "base/process.h"
#include "base/whereabouts.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "worker/node/agent.h"

struct child {
    struct loop *loop;
    const SpawnOrder *order;
    pid_t keeper;
    struct ward *ward;
    const struct whereabouts *whereabouts;
    int outputs[2]; /* non-blocking; only a command has the second, for its stderr */
    bool told_to_stop, killed;
    struct timer grace;
};

/* Borrows `order`. `folder` may be NULL. On success the caller owns *out. */
enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        const char *folder, struct child **out, struct error *err);

/* SIGTERM now, and SIGKILL for all its descendants after `grace_ms`. A second call can only hasten that. */
void child_stop(struct child *child, int64_t grace_ms);

/* Once its keeper has exited with `wait_status`. Appends what went wrong, or nothing if it ended because it
 * was told to or is a command that succeeded. Returns its exit code, as a shell would give it. */
int child_judge(const struct child *child, int wait_status, struct text *fault);

/* Accepts NULL. */
void child_destroy(struct child *child);
