/* The completion queue cannot wait on descriptors, so a helper thread waits on them with epoll and
 * posts what is ready. It has no public alarm either: an empty batch on a call that leads nowhere
 * completes at once, and is what wakes the loop. */
#include "rpc/transport/internal.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/signals.h"
#include "base/thread.h"

#include <errno.h>
#include <grpc/support/log.h>
#include <openssl/crypto.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { BACKGROUND_DELAY_MS = 2, SENDER_TURN_NS = 400000 };

/* Events name a watch by its descriptor, never by address: it may be stopped while one is on its
 * way. The worst that follows is one needless call of a later watch on the same number. */
struct watch {
    struct watch *next;
    struct loop *loop;
    int fd;
    loop_task *task;
    void *context;
};

struct loop {
    grpc_completion_queue *queue;
    bool stopped, closing;
    struct timer *timers; /* soonest first */
    struct stream *streams;

    pthread_mutex_t lock;
    pthread_cond_t turned, has_no_waiters;
    bool is_polled; /* some thread waits on the queue, until `polled_until` */
    int64_t polled_until;
    uint64_t turns, sends;
    int64_t sender_turned_at; /* on clock_nanoseconds */
    size_t waiters;
    pthread_t background_thread;
    bool has_background_thread, is_background_asleep;

    grpc_channel *wakeup_channel;
    grpc_call *wakeup_call;
    struct completion woken;

    pthread_mutex_t wakeup_lock; /* over the next three */
    int *ready;
    size_t ready_count;
    bool is_waking;

    struct watch *watches;
    int epoll, quit;
    pthread_t watcher;
    bool watching;
};

grpc_completion_queue *loop_queue(struct loop *loop)
{
    return loop->closing ? NULL : loop->queue;
}

struct stream **loop_streams(struct loop *loop)
{
    return &loop->streams;
}

/* `fd` is one that is ready, or -1. */
static void wake(struct loop *loop, int fd)
{
    pthread_mutex_lock(&loop->wakeup_lock);
    if (fd >= 0)
        *APPEND(loop->ready, loop->ready_count) = fd;
    if (!loop->is_waking)
        grpc_call_start_batch(loop->wakeup_call, NULL, 0, &loop->woken, NULL);
    loop->is_waking = true;
    pthread_mutex_unlock(&loop->wakeup_lock);
}

static int arm(struct loop *loop, int operation, int fd)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLONESHOT, .data.fd = fd};
    return epoll_ctl(loop->epoll, operation, fd, &event);
}

static void serve_descriptor(struct loop *loop, int fd)
{
    for (struct watch *watch = loop->watches; watch; watch = watch->next) {
        if (watch->fd == fd) {
            watch->task(watch->context);
            arm(loop, EPOLL_CTL_MOD, fd); /* fails harmlessly if the task stopped the watch */
            return;
        }
    }
}

static void take_wakeup(struct completion *completion, bool ok)
{
    (void)ok;
    struct loop *loop = CONTAINER_OF(completion, struct loop, woken);

    pthread_mutex_lock(&loop->wakeup_lock);
    int *ready = loop->ready;
    size_t ready_count = loop->ready_count;
    loop->ready = NULL;
    loop->ready_count = 0;
    loop->is_waking = false;
    pthread_mutex_unlock(&loop->wakeup_lock);

    for (size_t i = 0; i < ready_count && !loop->closing; i++)
        serve_descriptor(loop, ready[i]);
    free(ready);
}

static void *run_watcher(void *context)
{
    struct loop *loop = context;
    for (;;) {
        struct epoll_event event;
        if (epoll_wait(loop->epoll, &event, 1, -1) != 1)
            continue;
        if (event.data.fd == loop->quit)
            return NULL;
        wake(loop, event.data.fd);
    }
}

enum status watch_start(struct loop *loop, int fd, loop_task *task, void *context, struct watch **out,
                        struct error *err)
{
    if (arm(loop, EPOLL_CTL_ADD, fd) != 0)
        return error_set_errno(err, STATUS_FAILED, "watch a descriptor");

    struct watch *watch = memory_new(1, sizeof *watch);
    *watch = (struct watch){loop->watches, loop, fd, task, context};
    loop->watches = watch;
    if (out)
        *out = watch;
    return STATUS_OK;
}

void watch_stop(struct watch *watch)
{
    if (!watch)
        return;

    struct watch **link = &watch->loop->watches;
    while (*link != watch)
        link = &(*link)->next;
    *link = watch->next;
    epoll_ctl(watch->loop->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    free(watch);
}

void timer_stop(struct loop *loop, struct timer *timer)
{
    for (struct timer **link = &loop->timers; *link; link = &(*link)->next) {
        if (*link == timer) {
            *link = timer->next;
            return;
        }
    }
}

void timer_start(struct loop *loop, struct timer *timer, int64_t milliseconds, loop_task *task, void *context)
{
    timer_stop(loop, timer);

    int64_t due = clock_milliseconds() + milliseconds;
    struct timer **link = &loop->timers;
    while (*link && (*link)->due <= due)
        link = &(*link)->next;
    *timer = (struct timer){*link, due, task, context};
    *link = timer;
    if (loop->is_polled && due < loop->polled_until)
        wake(loop, -1);
}

static grpc_completion_type complete_one(struct loop *loop, int64_t deadline)
{
    gpr_timespec until = deadline == LOOP_FOR_EVER
                             ? gpr_inf_future(GPR_CLOCK_MONOTONIC)
                             : gpr_time_from_millis(deadline - clock_milliseconds(), GPR_TIMESPAN);
    loop->is_polled = true;
    loop->polled_until = deadline;
    pthread_mutex_unlock(&loop->lock);
    grpc_event event = grpc_completion_queue_next(loop->queue, until, NULL);
    pthread_mutex_lock(&loop->lock);
    loop->is_polled = false;

    if (event.type == GRPC_OP_COMPLETE) {
        struct completion *completion = event.tag;
        completion->done(completion, event.success);
    }
    return event.type;
}

static void turn(struct loop *loop, int64_t deadline)
{
    struct timer *timer = loop->timers;
    if (timer && timer->due <= clock_milliseconds()) {
        loop->timers = timer->next;
        timer->task(timer->context);
    } else {
        complete_one(loop, timer && timer->due < deadline ? timer->due : deadline);
    }
    loop->turns++;
    pthread_cond_broadcast(&loop->turned);
}

static void sleep_on(struct loop *loop, pthread_cond_t *condition, int64_t deadline)
{
    struct timespec until = {deadline / 1000, deadline % 1000 * 1000000};
    if (deadline == LOOP_FOR_EVER)
        pthread_cond_wait(condition, &loop->lock);
    else
        pthread_cond_timedwait(condition, &loop->lock, &until);
}

bool loop_await(struct loop *loop, bool (*is_true)(void *context), void *context, int64_t deadline)
{
    bool came_true = is_true(context);
    loop->waiters++;
    for (bool has_time = true; !came_true && has_time; came_true = is_true(context)) {
        if (loop->is_polled)
            sleep_on(loop, &loop->turned, deadline);
        else
            turn(loop, deadline);
        has_time = deadline == LOOP_FOR_EVER || clock_milliseconds() < deadline;
    }

    if (--loop->waiters == 0 && loop->is_background_asleep)
        pthread_cond_signal(&loop->has_no_waiters);
    return came_true;
}

void loop_note_sending(struct loop *loop)
{
    enum { TURNS = 3 }; /* for a write that has ended, a read, and whatever else is there */
    int64_t now = clock_nanoseconds();
    bool is_due = now - loop->sender_turned_at >= SENDER_TURN_NS;
    loop->sends++;
    loop->sender_turned_at = is_due ? now : loop->sender_turned_at;
    for (int i = 0; is_due && i < TURNS && !loop->is_polled; i++)
        turn(loop, 0);
}

void loop_notify(struct loop *loop)
{
    if (loop->is_polled && loop->waiters > 0)
        wake(loop, -1);
    pthread_cond_broadcast(&loop->turned);
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

bool loop_await_flag(struct loop *loop, bool *flag, int64_t deadline)
{
    return loop_await(loop, is_set, flag, deadline);
}

/* It naps while others are busy turning the loop, so that they never have to wake it. */
static void *run_background(void *context)
{
    struct loop *loop = context;
    pthread_mutex_lock(&loop->lock);
    for (uint64_t seen = loop->turns, seen_sends = 0; loop->has_background_thread;) {
        bool others_turned = loop->turns != seen || loop->sends != seen_sends;
        seen_sends = loop->sends;
        seen = loop->turns;
        if (others_turned) {
            sleep_on(loop, &loop->has_no_waiters, clock_milliseconds() + BACKGROUND_DELAY_MS);
        } else if (loop->waiters > 0) {
            loop->is_background_asleep = true;
            sleep_on(loop, &loop->has_no_waiters, LOOP_FOR_EVER);
            loop->is_background_asleep = false;
        } else {
            turn(loop, LOOP_FOR_EVER);
            seen = loop->turns - (loop->waiters > 0);
        }
    }
    pthread_mutex_unlock(&loop->lock);
    return NULL;
}

enum status loop_start_background(struct loop *loop, struct error *err)
{
    errno = pthread_create(&loop->background_thread, NULL, run_background, loop);
    loop->has_background_thread = errno == 0;
    return loop->has_background_thread ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "start a thread");
}

void loop_stop_background(struct loop *loop)
{
    if (!loop->has_background_thread)
        return;

    loop->has_background_thread = false;
    wake(loop, -1);
    pthread_cond_signal(&loop->has_no_waiters);
    pthread_mutex_unlock(&loop->lock);
    pthread_join(loop->background_thread, NULL);
    pthread_mutex_lock(&loop->lock);
}

void loop_lock(struct loop *loop)
{
    pthread_mutex_lock(&loop->lock);
}

void loop_unlock(struct loop *loop)
{
    pthread_mutex_unlock(&loop->lock);
}

void loop_run(struct loop *loop)
{
    loop->stopped = false;
    loop_await_flag(loop, &loop->stopped, LOOP_FOR_EVER);
}

void loop_stop(struct loop *loop)
{
    loop->stopped = true;
}

static void discard_log(gpr_log_func_args *arguments)
{
    (void)arguments;
}

/* gRPC's threads outlive main, and one that ended during OpenSSL's clean-up would free its state twice. This
 * counts only before OpenSSL's first use. */
__attribute__((constructor)) static void keep_openssl_at_exit(void)
{
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
}

enum status loop_create(struct loop **out, struct error *err)
{
    /* The threads that start here take no signals. A program may block one in order to wait for it. And
     * ThreadSanitizer puts off a handler until its thread wakes, which an idle one of gRPC's never does. */
    sigset_t mask = signals_block_asynchronous();

    /* Failures reach us as statuses, and are told once. gRPC is never shut down: that would only
     * delay the exit. */
    if (!getenv("GRPC_VERBOSITY"))
        gpr_set_log_function(discard_log);
    grpc_init();

    struct loop *loop = memory_new(1, sizeof *loop);
    pthread_mutex_init(&loop->lock, NULL);
    pthread_mutex_init(&loop->wakeup_lock, NULL);
    condition_init_monotonic(&loop->turned);
    condition_init_monotonic(&loop->has_no_waiters);
    pthread_mutex_lock(&loop->lock);
    loop->queue = grpc_completion_queue_create_for_next(NULL);
    loop->wakeup_channel = grpc_lame_client_channel_create("wakeup", GRPC_STATUS_UNAVAILABLE, "wakeup");
    loop->wakeup_call = grpc_channel_create_call(loop->wakeup_channel, NULL, 0, loop->queue,
                                                 grpc_slice_from_static_string("/"), NULL,
                                                 gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    loop->woken.done = take_wakeup;

    loop->epoll = epoll_create1(EPOLL_CLOEXEC);
    loop->quit = eventfd(0, EFD_CLOEXEC);
    if (loop->epoll >= 0 && loop->quit >= 0 && arm(loop, EPOLL_CTL_ADD, loop->quit) == 0) {
        errno = pthread_create(&loop->watcher, NULL, run_watcher, loop);
        loop->watching = errno == 0;
    }
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    if (!loop->watching) {
        error_format_errno(err, "create an event loop");
        loop_destroy(loop);
        return STATUS_FAILED;
    }

    *out = loop;
    return STATUS_OK;
}

void loop_destroy(struct loop *loop)
{
    if (!loop)
        return;

    loop_stop_background(loop);
    if (loop->watching && eventfd_write(loop->quit, 1) == 0)
        pthread_join(loop->watcher, NULL);
    for (struct watch *watch = loop->watches, *next; watch; watch = next) {
        next = watch->next;
        free(watch);
    }
    close(loop->quit);
    close(loop->epoll);

    loop->closing = true;
    streams_cancel_all(loop->streams);
    grpc_completion_queue_shutdown(loop->queue);
    while (complete_one(loop, LOOP_FOR_EVER) != GRPC_QUEUE_SHUTDOWN)
        continue;

    grpc_call_unref(loop->wakeup_call);
    grpc_channel_destroy(loop->wakeup_channel);
    grpc_completion_queue_destroy(loop->queue);
    pthread_mutex_unlock(&loop->lock);
    pthread_cond_destroy(&loop->has_no_waiters);
    pthread_cond_destroy(&loop->turned);
    pthread_mutex_destroy(&loop->wakeup_lock);
    pthread_mutex_destroy(&loop->lock);
    free(loop);
}
