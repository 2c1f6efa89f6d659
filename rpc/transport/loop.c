/* The completion queue cannot wait on descriptors, so a helper thread waits on them with epoll and
 * posts what is ready. It has no public alarm either: an empty batch on a call that leads nowhere
 * completes at once, and is what wakes the loop for a post. */
#include "rpc/transport/internal.h"

#include "base/clock.h"
#include "base/memory.h"

#include <errno.h>
#include <grpc/support/log.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct post {
    loop_task *task;
    void *context;
};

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

    grpc_channel *nowhere;
    grpc_call *doorbell;
    struct completion rung;

    pthread_mutex_t lock; /* over the next five */
    struct post *posts;
    size_t post_count;
    int *ready;
    size_t ready_count;
    bool ringing;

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

/* With the lock held. */
static void ring(struct loop *loop)
{
    if (!loop->ringing)
        grpc_call_start_batch(loop->doorbell, NULL, 0, &loop->rung, NULL);
    loop->ringing = true;
}

void loop_post(struct loop *loop, loop_task *task, void *context)
{
    pthread_mutex_lock(&loop->lock);
    *APPEND(loop->posts, loop->post_count) = (struct post){task, context};
    ring(loop);
    pthread_mutex_unlock(&loop->lock);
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

static void answer_doorbell(struct completion *completion, bool ok)
{
    (void)ok;
    struct loop *loop = CONTAINER_OF(completion, struct loop, rung);

    pthread_mutex_lock(&loop->lock);
    struct post *posts = loop->posts;
    int *ready = loop->ready;
    size_t post_count = loop->post_count, ready_count = loop->ready_count;
    loop->posts = NULL;
    loop->ready = NULL;
    loop->post_count = loop->ready_count = 0;
    loop->ringing = false;
    pthread_mutex_unlock(&loop->lock);

    for (size_t i = 0; i < post_count && !loop->closing; i++)
        posts[i].task(posts[i].context);
    for (size_t i = 0; i < ready_count && !loop->closing; i++)
        serve_descriptor(loop, ready[i]);
    free(posts);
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

        pthread_mutex_lock(&loop->lock);
        *APPEND(loop->ready, loop->ready_count) = event.data.fd;
        ring(loop);
        pthread_mutex_unlock(&loop->lock);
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
}

static grpc_completion_type complete_one(struct loop *loop, gpr_timespec deadline)
{
    grpc_event event = grpc_completion_queue_next(loop->queue, deadline, NULL);
    if (event.type == GRPC_OP_COMPLETE) {
        struct completion *completion = event.tag;
        completion->done(completion, event.success);
    }
    return event.type;
}

void loop_turn(struct loop *loop)
{
    complete_one(loop, gpr_inf_future(GPR_CLOCK_MONOTONIC));
}

void loop_run(struct loop *loop)
{
    for (loop->stopped = false; !loop->stopped;) {
        struct timer *timer = loop->timers;
        int64_t wait = timer ? timer->due - clock_milliseconds() : 0;
        if (!timer) {
            loop_turn(loop);
        } else if (wait > 0) {
            complete_one(
                loop, gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_millis(wait, GPR_TIMESPAN)));
        } else {
            loop->timers = timer->next;
            timer->task(timer->context);
        }
    }
}

void loop_stop(struct loop *loop)
{
    loop->stopped = true;
}

static void discard_log(gpr_log_func_args *arguments)
{
    (void)arguments;
}

enum status loop_create(struct loop **out, struct error *err)
{
    /* Failures reach us as statuses, and are told once. gRPC is never shut down: that would only
     * delay the exit. */
    if (!getenv("GRPC_VERBOSITY"))
        gpr_set_log_function(discard_log);
    grpc_init();

    struct loop *loop = memory_new(1, sizeof *loop);
    pthread_mutex_init(&loop->lock, NULL);
    loop->queue = grpc_completion_queue_create_for_next(NULL);
    loop->nowhere = grpc_lame_client_channel_create("doorbell", GRPC_STATUS_UNAVAILABLE, "doorbell");
    loop->doorbell =
        grpc_channel_create_call(loop->nowhere, NULL, 0, loop->queue, grpc_slice_from_static_string("/"),
                                 NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    loop->rung.done = answer_doorbell;

    loop->epoll = epoll_create1(EPOLL_CLOEXEC);
    loop->quit = eventfd(0, EFD_CLOEXEC);
    if (loop->epoll >= 0 && loop->quit >= 0 && arm(loop, EPOLL_CTL_ADD, loop->quit) == 0) {
        errno = pthread_create(&loop->watcher, NULL, run_watcher, loop);
        loop->watching = errno == 0;
    }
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
    while (complete_one(loop, gpr_inf_future(GPR_CLOCK_MONOTONIC)) != GRPC_QUEUE_SHUTDOWN)
        continue;

    grpc_call_unref(loop->doorbell);
    grpc_channel_destroy(loop->nowhere);
    grpc_completion_queue_destroy(loop->queue);
    pthread_mutex_destroy(&loop->lock);
    free(loop);
}
