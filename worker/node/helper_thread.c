#include "worker/node/helper_thread.h"

#include "base/clock.h"
#include "base/thread.h"

#include <errno.h>

enum { QUIT_POLL_MS = 100 };

static void poll_for_quit(void *context)
{
    struct helper_thread *helper = context;
    helper->client.is_abandoned = helper->is_quitting;
    timer_start(helper->client.loop, &helper->quit_timer, QUIT_POLL_MS, poll_for_quit, helper);
}

static void *run_helper(void *context)
{
    struct helper_thread *helper = context;
    loop_lock(helper->client.loop);
    poll_for_quit(helper);
    helper->run(helper->context);
    client_close(&helper->client);
    return NULL;
}

enum status helper_start(struct helper_thread *helper, const struct contact *contact, void (*run)(void *),
                         void *context, struct error *err)
{
    *helper = (struct helper_thread){
        .lock = PTHREAD_MUTEX_INITIALIZER, .client.contact = *contact, .run = run, .context = context};
    condition_init_monotonic(&helper->woken);
    enum status status = loop_create(&helper->client.loop, err);
    if (status != STATUS_OK)
        return status;

    loop_unlock(helper->client.loop);
    errno = pthread_create(&helper->thread, NULL, run_helper, helper);
    helper->is_running = errno == 0;
    if (helper->is_running)
        return STATUS_OK;

    error_format_errno(err, "start a thread");
    loop_lock(helper->client.loop);
    client_close(&helper->client);
    return STATUS_FAILED;
}

void helper_sleep(struct helper_thread *helper, int64_t milliseconds)
{
    int64_t until = clock_milliseconds() + milliseconds;
    if (helper->is_quitting)
        return;
    if (milliseconds < 0)
        pthread_cond_wait(&helper->woken, &helper->lock);
    else
        pthread_cond_timedwait(&helper->woken, &helper->lock,
                               &(struct timespec){until / 1000, until % 1000 * 1000000});
}

void helper_wake(struct helper_thread *helper)
{
    pthread_cond_signal(&helper->woken);
}

void helper_join(struct helper_thread *helper)
{
    if (!helper->is_running)
        return;
    pthread_mutex_lock(&helper->lock);
    helper->is_quitting = true;
    helper_wake(helper);
    pthread_mutex_unlock(&helper->lock);
    pthread_join(helper->thread, NULL);
    helper->is_running = false;
}
