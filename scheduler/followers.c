/* The calls that wait on a job: Watch and Locate. A watcher is fed from the job's files, as fast as it reads,
 * so a slow or suspended client costs no memory. */
#include "base/numbers.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdlib.h>

enum { NEWS_BYTES = 64 << 10, NEWS_IN_FLIGHT = 4, MOST_LAG_BYTES = 1 << 20 };

struct follower {
    struct follower *next, **link; /* among its job's; `link` is NULL while it is not */
    struct scheduler *scheduler;
    struct stream *stream;
    bool was_asked;
    uint32_t job;

    /* Watch. */
    char *folder;
    struct place {
        uint64_t offset;
        bool may_have_more;
    } * places; /* by journal */
    uint32_t first_journal, end_journal;
    JobNews *last; /* goes when the journals have been read through */

    /* Locate. */
    uint32_t life;
};

static void enlist(struct follower *follower, struct job *job)
{
    follower->link = &job->followers;
    follower->next = job->followers;
    if (follower->next)
        follower->next->link = &follower->next;
    job->followers = follower;
}

static void delist(struct follower *follower)
{
    if (follower->link)
        *follower->link = follower->next;
    if (follower->link && follower->next)
        follower->next->link = follower->link;
    follower->link = NULL;
}

/* Returns whether there may be more. */
static bool send_news(struct follower *follower, uint32_t journal)
{
    uint8_t buffer[NEWS_BYTES];
    struct place *place = &follower->places[journal];
    JobNews news = JOB_NEWS__INIT;
    news.journal = journal;
    news.text = (ProtobufCBinaryData){
        results_follow(follower->folder, journal, &place->offset, buffer, sizeof buffer), buffer};
    news.offset = place->offset;
    if (news.text.len > 0)
        stream_send(follower->stream, &news);
    return news.text.len > 0;
}

static void feed(void *context)
{
    struct follower *follower = context;
    for (bool more = true; more;) {
        if (stream_backlog(follower->stream) >= NEWS_IN_FLIGHT)
            return;
        more = false;
        for (uint32_t journal = follower->first_journal; journal < follower->end_journal; journal++)
            if (follower->places[journal].may_have_more)
                more |= follower->places[journal].may_have_more = send_news(follower, journal);
    }

    if (follower->last) {
        stream_send(follower->stream, follower->last);
        stream_finish(follower->stream, STATUS_OK, "");
    }
}

void followers_feed(struct job *job, uint32_t journal)
{
    for (struct follower *follower = job->followers; follower; follower = follower->next) {
        if (journal >= follower->first_journal && journal < follower->end_journal) {
            follower->places[journal].may_have_more = true;
            feed(follower);
        }
    }
}

/* The caller of `troupe run`, which is the earliest to follow its logs. */
static const struct follower *first_log_follower(const struct job *job)
{
    const struct follower *first = NULL;
    for (const struct follower *follower = job->followers; follower; follower = follower->next)
        first = follower->end_journal > JOURNAL_FIRST_LOG ? follower : first;
    return first;
}

uint64_t followers_offset(const struct job *job, uint32_t journal)
{
    const struct follower *follower = first_log_follower(job);
    return follower && journal < follower->end_journal ? follower->places[journal].offset : 0;
}

bool followers_are_behind(const struct job *job)
{
    const struct follower *follower = first_log_follower(job);
    for (uint32_t journal = JOURNAL_FIRST_LOG; follower && journal < follower->end_journal; journal++)
        if (follower->places[journal].may_have_more &&
            results_length(follower->folder, journal) > follower->places[journal].offset + MOST_LAG_BYTES)
            return true;
    return !follower;
}

/* A private scheduler's node may have been waiting for this follower. */
static void feed_more(void *context)
{
    struct follower *follower = context;
    feed(follower);
    const struct job *job = scheduler_job(follower->scheduler, follower->job);
    if (job && job_passes_output(follower->scheduler, job) && follower->scheduler->core.node_count > 0)
        node_acknowledge(follower->scheduler, 0);
}

/* NULL if the call is refused, or has had its request. */
static JobNews *look_up(struct follower *follower, uint32_t id)
{
    struct error err;
    JobNews *news = NULL;
    enum status status = follower->was_asked ? STATUS_OK : job_look_up(follower->scheduler, id, &news, &err);
    if (status != STATUS_OK)
        stream_finish(follower->stream, status, err.message);
    follower->was_asked = true;
    follower->job = news ? id : follower->job;
    return news;
}

static void watch(void *context, const void *message)
{
    struct follower *follower = context;
    const WatchRequest *request = message;
    JobNews *news = look_up(follower, request->job);
    if (!news)
        return;

    uint32_t ranks = 2 * (uint32_t)news->info->max_workers; /* leavers rank after the rest */
    follower->folder = job_folder(follower->scheduler, request->job);
    follower->first_journal = request->first_journal;
    follower->end_journal = (uint32_t)size_min(request->end_journal, journal_of_rank(ranks, false));
    follower->places = memory_new(follower->end_journal, sizeof *follower->places);
    for (uint32_t journal = 0; journal < follower->end_journal; journal++)
        follower->places[journal] =
            (struct place){journal < request->n_offsets ? request->offsets[journal] : 0, true};

    struct job *job = scheduler_job(follower->scheduler, request->job);
    if (job && request->follows) {
        enlist(follower, job);
        message_free(news);
    } else {
        follower->last = news;
    }
    stream_send(follower->stream, &(JobNews)JOB_NEWS__INIT);
    feed(follower);
}

static void answer(struct follower *follower, const struct worker *worker, const char *cause)
{
    Location location = LOCATION__INIT;
    location.job = follower->job;
    location.cause = (char *)cause;
    if (worker) {
        location.life = worker->id + 1;
        location.address = worker->address;
        location.certificate = follower->scheduler->identity.actors.certificate;
    }
    stream_send(follower->stream, &location);
    stream_finish(follower->stream, STATUS_OK, "");
    delist(follower);
}

static void try_to_locate(struct follower *follower)
{
    const struct core_job *job = core_job(&follower->scheduler->core, follower->job);
    const struct core_worker *placed =
        job->worker_count > 0 && job->workers[0]->state != WORKER_STOPPING ? job->workers[0] : NULL;
    const struct worker *worker = placed ? scheduler_worker(follower->scheduler, job->id, placed->id) : NULL;
    if (job->error)
        answer(follower, NULL, job->error);
    else if (follower->life && !(placed && placed->id + 1 == follower->life))
        answer(follower, NULL, job->cause ? job->cause : "it was stopped");
    else if (!follower->life && worker && worker->address)
        answer(follower, worker, "");
}

void followers_locate(struct job *job)
{
    for (struct follower *follower = job->followers, *next; follower; follower = next) {
        next = follower->next;
        if (!follower->folder)
            try_to_locate(follower);
    }
}

static void locate_by_name(struct follower *follower, const char *name)
{
    struct error err;
    const struct job *job = *name ? find_actor(follower->scheduler, name) : NULL;
    error_format(&err, "no live actor is named %s", phrase_quoted(name).string);
    follower->job = job ? job->id : 0;
    if (job)
        answer(follower, NULL, "");
    else
        stream_finish(follower->stream, STATUS_FAILED, err.message);
}

static void locate(void *context, const void *message)
{
    struct follower *follower = context;
    const LocateRequest *request = message;
    if (!request->job && !follower->was_asked) {
        locate_by_name(follower, request->name);
        return;
    }

    JobNews *news = look_up(follower, request->job);
    struct job *job = scheduler_job(follower->scheduler, request->job);
    if (news && job && job->submission->kind == JOB_KIND__ACTOR) {
        follower->life = request->life;
        enlist(follower, job);
        try_to_locate(follower);
    } else if (news && job) {
        stream_finish(follower->stream, STATUS_FAILED, "it is not an actor");
    } else if (news) {
        answer(follower, NULL, news->info->why_case ? news->info->error : news->info->state);
    }
    message_free(news);
}

void followers_end(struct job *job, const JobNews *news)
{
    for (struct follower *follower; (follower = job->followers);) {
        delist(follower);
        follower->last = message_copy(news);
        if (follower->folder)
            feed(follower);
        else
            answer(follower, NULL, news->info->why_case ? news->info->error : news->info->state);
    }
}

static void refuse_if_unasked(void *context)
{
    struct follower *follower = context;
    if (!follower->was_asked)
        stream_finish(follower->stream, STATUS_INVALID, "the call carried no request");
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    struct follower *follower = context;
    delist(follower);
    message_free(follower->last);
    free(follower->places);
    free(follower->folder);
    free(follower);
}

static void accept_follower(struct scheduler *scheduler, struct stream *stream,
                            void (*take)(void *, const void *))
{
    struct follower *follower = memory_new(1, sizeof *follower);
    follower->scheduler = scheduler;
    follower->stream = stream;
    stream_handle(stream, &(struct stream_handler){take, refuse_if_unasked, feed_more, forget}, follower);
}

void accept_watch(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_follower(context, stream, watch);
}

void accept_locate(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    accept_follower(context, stream, locate);
}
