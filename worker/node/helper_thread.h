/* A thread for the agent's slow work, with its own client, on which it can block. The agent's main thread
 * must stay free for heartbeats and signals. */
#pragma once

#include "rpc/client/client.h"

#include <pthread.h>
#include <stdatomic.h>

struct helper_thread {
    pthread_t thread;
    pthread_mutex_t lock; /* the helper's owner may use it too */
    pthread_cond_t woken;
    atomic_bool is_quitting;
    bool is_running;

    /* Only for the helper thread. Every call ends, with STATUS_INTERRUPTED, soon after helper_join. */
    struct client client;
    struct timer quit_timer;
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
