/* One worker's process, with its keeper and its output. */
#pragma once

#include "base/crash_context.h"
#include "base/process.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "worker/node/agent.h"
#include "worker/node/working_dir.h"

struct child {
    struct loop *loop;
    const SpawnOrder *order;
    struct working_dir *dir;
    pid_t supervisor;
    struct supervised *supervised;
    struct crash_context *crash_context;
    int outputs[2]; /* non-blocking, and the caller's to close; only a command has the second, for its stderr
                     */
    bool told_to_stop, killed;
    struct timer grace, linger;
};

/* Borrows `order`, and `dir`, which may be NULL. On success the caller owns *out. */
enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        struct working_dir *dir, struct child **out, struct error *err);

/* That signal now, to its whole process group, and SIGKILL for all its descendants after `grace_ms`. Only a
 * command gets any other than SIGTERM. A second call can only hasten the kill. */
void child_stop(struct child *child, int signal, int64_t grace_ms);

/* Passes a signal on to a command, which may go on. */
void child_signal(const struct child *child, int signal);

/* Once its process has ended, or its keeper has, with `wait_status`. The caller calls message_free. What a
 * command has left running gets a moment to end by itself, as a filter of its output will, and is then
 * stopped.
 */
ActorEnd *child_judge(struct child *child, int wait_status);

/* Accepts NULL. */
void child_destroy(struct child *child);
