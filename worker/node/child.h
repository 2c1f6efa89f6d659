/* One worker's process, with its supervisor and its output pipes. */
#pragma once

#include "base/crash_context.h"
#include "base/process.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "rpc/transport/loop.h"
#include "worker/node/agent.h"
#include "worker/node/installation.h"
#include "worker/node/memory_monitor.h"
#include "worker/node/working_dir.h"

struct child {
    struct loop *loop;
    const SpawnOrder *order;
    struct working_dir *dir;
    pid_t supervisor;
    struct supervised *supervised;
    struct crash_context *crash_context;
    /* Non-blocking pipes, which the caller closes. Only a command has the second, for its stderr. */
    int outputs[2];
    struct installation installation; /* of a command's requirements; the caller watches and reads it */
    struct memory_watch memory;       /* the caller adds it to a monitor */
    bool told_to_stop, was_signalled, killed;
    struct timer grace, orphan_grace;
};

/* Borrows `order`, and `dir`, which may be NULL. On success the caller owns *out. */
enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        struct working_dir *dir, struct child **out, struct error *err);

/* Sends the signal to the child's whole process group, and SIGKILL to all its descendants after `grace_ms`.
 * An actor always gets SIGTERM. A second call can only bring the kill forward. With CHILD_NO_SIGNAL there is
 * only the kill, for a program that the scheduler tells to stop. An installer is killed at once. */
enum { CHILD_NO_SIGNAL = -1 };
void child_stop(struct child *child, int signal, int64_t grace_ms);

/* Passes a signal on to a command, which may go on. */
void child_signal(const struct child *child, int signal);

/* Describes how the child ended. Call it once the process has ended, or once its supervisor has, with
 * `wait_status`. The caller calls message_free. Processes that a command left running get a moment to end by
 * themselves, as a filter of its output will, and are then stopped. */
ActorEnd *child_describe_end(struct child *child, int wait_status);

/* Accepts NULL. */
void child_destroy(struct child *child);

/* Otherwise its errors go with its output. */
static inline bool order_has_stderr(const SpawnOrder *order)
{
    return order->n_command > 0 || order->n_actor_command > 0;
}
