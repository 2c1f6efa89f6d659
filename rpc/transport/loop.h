/* An event loop over one gRPC completion queue. Streams, timers and watched descriptors all call back with
 * the loop's lock held, and everything in this folder needs that lock. A program with one thread takes it
 * once.
 *
 * There is no loop thread as such: whoever waits for something turns the loop, so a reply reaches its caller
 * with no thread between them. While nobody waits, a background thread can. */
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

/* The caller holds the lock at first. */
enum status loop_create(struct loop **out, struct error *err);

/* With the lock held. Cancels the streams that are left, without calling their handlers. Accepts NULL. */
void loop_destroy(struct loop *loop);

void loop_lock(struct loop *loop);
void loop_unlock(struct loop *loop);

#define LOOP_FOR_EVER INT64_MAX

/* Lets go of the lock meanwhile. Returns whether it came true by `deadline`, on clock_milliseconds. Not from
 * a callback. */
bool loop_await(struct loop *loop, bool (*is_true)(void *context), void *context, int64_t deadline);
bool loop_await_flag(struct loop *loop, bool *flag, int64_t deadline);

/* For a thread that sends one message after another, and waits for none. It turns the loop now and then, so
 * that the background thread does not compete with it, and what it sends meanwhile leaves together. */
void loop_note_sending(struct loop *loop);

/* After changing what others await, outside a callback. */
void loop_notify(struct loop *loop);

/* Returns after a callback has called loop_stop. */
void loop_run(struct loop *loop);
void loop_stop(struct loop *loop);

/* Starts a background thread, which turns the loop whenever nobody else has for a moment. */
enum status loop_start_background(struct loop *loop, struct error *err);

/* Ends that thread. Nothing is then called back unless someone waits. */
void loop_stop_background(struct loop *loop);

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
