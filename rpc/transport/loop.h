/* An event loop over one gRPC completion queue. Streams, timers, watched descriptors and posted tasks
 * all call back on the thread that runs it, so their users need no locks. Only loop_post may be
 * called from another thread. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

struct loop;
struct watch;

typedef void loop_task(void *context);

/* Lives in its user's memory. A zeroed one is stopped. */
struct timer {
    struct timer *next;
    int64_t due;
    loop_task *task;
    void *context;
};

enum status loop_create(struct loop **out, struct error *err);

/* Cancels the streams that are left, without calling their handlers. Accepts NULL. */
void loop_destroy(struct loop *loop);

/* Returns after a callback has called loop_stop. */
void loop_run(struct loop *loop);
void loop_stop(struct loop *loop);

/* Tasks run in the order posted. Those still waiting when the loop is destroyed are dropped. */
void loop_post(struct loop *loop, loop_task *task, void *context);

/* Fires once. Starting a running timer restarts it. */
void timer_start(struct loop *loop, struct timer *timer, int64_t milliseconds, loop_task *task,
                 void *context);
void timer_stop(struct loop *loop, struct timer *timer);

/* Calls `task` whenever `fd` is readable or at its end, and now and then when it is neither.
 * `out` may be NULL for a watch that lasts as long as the loop. */
enum status watch_start(struct loop *loop, int fd, loop_task *task, void *context, struct watch **out,
                        struct error *err);

/* Call it before closing the descriptor. Accepts NULL. */
void watch_stop(struct watch *watch);
