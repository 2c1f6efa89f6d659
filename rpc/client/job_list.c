#include "rpc/client/job_list.h"

#include "base/clock.h"
#include "rpc/proto/message.h"

#include <stdlib.h>

struct listing {
    struct exchange exchange;
    JobList *whole;
    size_t ended;
};

uint32_t job_info_id(const JobInfo *info)
{
    return (uint32_t)strtoul(info->id, NULL, 10);
}

static enum status take_part(void *context, const void *message, struct error *err)
{
    (void)message, (void)err;
    struct listing *listing = context;
    JobList *whole = listing->whole, *part = stream_keep_message(listing->exchange.stream);
    for (size_t i = 0; i < part->n_jobs; i++) {
        *APPEND(whole->jobs, whole->n_jobs) = part->jobs[i];
        listing->ended += part->jobs[i]->end_case != 0;
    }
    part->n_jobs = 0;

    for (size_t i = whole->n_counts; i < part->n_counts; i++)
        *APPEND(whole->counts, whole->n_counts) = message_copy(part->counts[i]);
    whole->ended_before = part->ended_before;
    message_free(part);
    return STATUS_OK;
}

static int by_id_and_live_first(const void *a, const void *b)
{
    const JobInfo *left = *(JobInfo *const *)a, *right = *(JobInfo *const *)b;
    int64_t order = (int64_t)job_info_id(left) - job_info_id(right);
    return order ? (order > 0) - (order < 0) : (left->end_case != 0) - (right->end_case != 0);
}

/* A job that is just ending may come as both live and ended. Other calls still show it as live. */
static void sort_and_drop_repeats(JobList *list)
{
    if (list->n_jobs > 0)
        qsort(list->jobs, list->n_jobs, sizeof *list->jobs, by_id_and_live_first);

    size_t kept = 0;
    for (size_t i = 0; i < list->n_jobs; i++) {
        const JobInfo *before = kept > 0 ? list->jobs[kept - 1] : NULL;
        if (before && !before->end_case && job_info_id(before) == job_info_id(list->jobs[i]))
            message_free(list->jobs[i]);
        else
            list->jobs[kept++] = list->jobs[i];
    }
    list->n_jobs = kept;
}

enum status client_list_jobs(struct client *client, JobFilter filter, JobList **out, struct error *err)
{
    *out = message_create(&job_list__descriptor);
    enum status status;
    do {
        struct listing listing = {{take_part, .context = &listing}, .whole = *out};
        exchange_start(&listing.exchange, client, "Jobs", &filter);
        status = exchange_wait(&listing.exchange,
                               client->timeout_ms ? clock_milliseconds() + client->timeout_ms : LOOP_FOR_EVER,
                               err);

        filter.max_ended -= (uint32_t)listing.ended;
        filter.ended_before = (*out)->ended_before;
        filter.max_live = filter.wants_counts = 0;
    } while (status == STATUS_OK && filter.ended_before && filter.max_ended > 0);

    sort_and_drop_repeats(*out);
    return status;
}
