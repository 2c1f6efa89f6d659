/* A thread of the agent's for work that may take long, with a client of its own on which it can wait. The
 * agent's own thread must stay free for heartbeats and signals. */
#pragma once

#include "rpc/client/client.h"

#include <pthread.h>
#include <stdatomic.h>

struct helper_thread {
    pthread_t thread;
    pthread_mutex_t lock; /* for its owner's use too */
    pthread_cond_t woken;
    atomic_bool is_quitting;
    bool is_running;

    /* The thread's own. Every call ends, with STATUS_INTERRUPTED, soon after it is told to quit. */
    struct client client;
    struct timer watchman;
    void (*run)(void *context);
    void *context;
};

enum status helper_start(struct helper_thread *helper, const struct contact *contact, void (*run)(void *),
                         void *context, struct error *err);

/* On the thread, with the lock held. It may return early. A negative time is for ever. */
void helper_sleep(struct helper_thread *helper, int64_t milliseconds);

/* With the lock held. */
void helper_wake(struct helper_thread *helper);

/* Tells it to quit, and waits until it has. Accepts one that never started. */
void helper_join(struct helper_thread *helper);
