#include "rpc/client/followers.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"

#include <stdlib.h>
#include <string.h>

enum { RETRY_MS = 500, JOURNALS = JOURNAL_FIRST_LOG + 2 };

struct follower {
    struct follower *next;
    struct followers *followers;
    uint32_t job;
    uint64_t offsets[JOURNALS];
    struct stream *stream; /* NULL while it waits for the timer */
    struct timer retry;
};

static void remove_first(struct follower **link)
{
    struct follower *follower = *link;
    *link = follower->next;
    if (follower->stream)
        stream_abandon(follower->stream);
    timer_stop(follower->followers->client->loop, &follower->retry);
    free(follower);
}

static void finish(struct follower *follower, const char *why)
{
    inbox_add_copy(follower->followers->inbox, ARRIVAL_JOB_ENDED, follower->job, why, strlen(why));
    struct follower **link = &follower->followers->first;
    while (*link != follower)
        link = &(*link)->next;
    remove_first(link);
}

static void take_update(void *context, const void *message)
{
    struct follower *follower = context;
    const JobUpdate *update = message;
    if (update->text.len > 0 && update->journal < JOURNALS) {
        follower->offsets[update->journal] = update->offset;
        inbox_add_copy(follower->followers->inbox,
                       journal_is_stderr(update->journal) ? ARRIVAL_STDERR : ARRIVAL_STDOUT, follower->job,
                       update->text.data, update->text.len);
    }
    if (update->info)
        finish(follower, update->info->why_case ? update->info->error : update->info->state);
}

static void watch(void *context);

static void take_close(void *context, enum status status, const char *why)
{
    struct follower *follower = context;
    follower->stream = NULL;
    if (status == STATUS_BROKEN)
        timer_start(follower->followers->client->loop, &follower->retry, RETRY_MS, watch, follower);
    else
        finish(follower, why);
}

static void watch(void *context)
{
    static const struct stream_handler handler = {.message = take_update, .closed = take_close};
    struct follower *follower = context;
    WatchRequest request = WATCH_REQUEST__INIT;
    request.job = follower->job;
    request.first_journal = JOURNAL_FIRST_LOG;
    request.end_journal = JOURNALS;
    request.offsets = follower->offsets;
    request.n_offsets = JOURNALS;
    request.follows = true;
    follower->stream = client_tell(follower->followers->client, "Watch", &request, &handler, follower);
}

void followers_add(struct followers *followers, uint32_t job)
{
    struct follower *follower = memory_new(1, sizeof *follower);
    *follower = (struct follower){followers->first, followers, .job = job};
    followers->first = follower;
    watch(follower);
}

void followers_close(struct followers *followers)
{
    while (followers->first)
        remove_first(&followers->first);
}
