#include "rpc/client/watch.h"

#include "base/clock.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdlib.h>

enum { LONGEST_LOG_LINE = 64 << 10, PATIENCE_MS = 600000, RETRY_MS = 200 };

struct reader {
    struct watching *watching;
    WatchRequest request;
    struct text *rests; /* by journal, as the offsets are: the line that is not whole yet */
    int64_t heard;      /* when; 0 until the scheduler has answered */
    bool was_answered;  /* in the latest call */
};

/* A progress bar ends its lines with a carriage return. */
static void pass_lines(struct reader *reader, uint32_t journal, bool is_last)
{
    struct text *rest = &reader->rests[journal];
    size_t begin = 0;
    for (size_t end = 1; end <= rest->length; end++) {
        char last = rest->data[end - 1];
        bool is_cut = (is_last && end == rest->length) || end - begin == LONGEST_LOG_LINE ||
                      (last == '\r' && rest->data[end] != '\n');
        if (last == '\n' || (journal != JOURNAL_EVENTS && is_cut)) {
            reader->watching->line(reader->watching->context, journal, rest->data + begin, end - begin);
            begin = end;
        }
    }
    text_consume(rest, begin);
}

static enum status take_news(void *context, const void *message, struct error *err)
{
    (void)err;
    struct reader *reader = context;
    const JobNews *news = message;
    reader->was_answered = true;
    if (news->info && !reader->watching->info) {
        reader->watching->info = message_copy(news->info);
        reader->watching->outcome = status_from_wire(news->status);
    }
    if (news->text.len == 0)
        return STATUS_OK;

    for (WatchRequest *request = &reader->request; request->n_offsets <= news->journal;
         (void)APPEND(request->offsets, request->n_offsets))
        reader->rests = memory_grow(reader->rests, request->n_offsets, sizeof *reader->rests);
    reader->request.offsets[news->journal] = news->offset;
    text_append(&reader->rests[news->journal], news->text.data, news->text.len);
    pass_lines(reader, news->journal, reader->watching->is_unbuffered);
    return STATUS_OK;
}

static enum status read_until_done(struct client *client, struct reader *reader, struct error *err)
{
    const struct watching *watching = reader->watching;
    for (;;) {
        struct exchange exchange = {.take = take_news, .context = reader};
        reader->was_answered = false;
        exchange_start(&exchange, client, "Watch", &reader->request);
        enum status status =
            exchange_wait(&exchange, watching->deadline ? watching->deadline : LOOP_FOR_EVER, err);
        if (watching->info)
            return STATUS_OK;

        int64_t now = clock_milliseconds();
        reader->heard = reader->was_answered ? now : reader->heard;
        bool may_return = watching->follows && reader->heard && now - reader->heard < PATIENCE_MS &&
                          !contact_is_private(&client->contact);
        if (status != STATUS_BROKEN || !may_return)
            return status == STATUS_OK ? error_set(err, STATUS_FAILED, "the scheduler gave no answer")
                                       : status;
        if (watching->deadline && now >= watching->deadline)
            return STATUS_INTERRUPTED;
        loop_await_flag(client->loop, &client->is_abandoned, now + RETRY_MS);
    }
}

enum status client_watch(struct client *client, struct watching *watching, struct error *err)
{
    struct reader reader = {.watching = watching, .request = WATCH_REQUEST__INIT};
    reader.request.job = watching->job;
    reader.request.first_journal = watching->first_journal;
    reader.request.end_journal = watching->end_journal;
    reader.request.follows = watching->follows;

    enum status status = read_until_done(client, &reader, err);
    for (uint32_t journal = 0; journal < reader.request.n_offsets; journal++) {
        pass_lines(&reader, journal, true);
        text_free(&reader.rests[journal]);
    }
    free(reader.rests);
    free(reader.request.offsets);
    return status;
}

enum status client_await_job(struct client *client, struct watching *watching, struct error *err)
{
    watching->follows = true;
    enum status status = client_watch(client, watching, err);
    if (status == STATUS_OK && watching->outcome != STATUS_OK)
        status = error_set(err, watching->outcome, "%s",
                           watching->info->why_case ? watching->info->error : watching->info->state);
    message_free(watching->info);
    watching->info = NULL;
    return status;
}
