#include "rpc/client/watch.h"

#include "base/clock.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdlib.h>

enum { LONGEST_LOG_LINE = 64 << 10, SCHEDULER_TIMEOUT_MS = 600000, RETRY_MS = 200 };

struct partial_line {
    struct text text;
    int64_t time; /* of its latest piece */
};

struct reader {
    struct watching *watching;
    WatchRequest request;
    struct partial_line *partial_lines; /* by journal, as the offsets are */
    int64_t answered_at;                /* when the scheduler last answered; 0 until it has */
    bool was_answered;                  /* in the latest call */
};

/* A progress bar ends its lines with a carriage return. */
static void pass_lines(struct reader *reader, uint32_t journal, bool is_last)
{
    struct text *partial = &reader->partial_lines[journal].text;
    reader->watching->time = reader->partial_lines[journal].time;
    size_t begin = 0;
    for (size_t end = 1; end <= partial->length; end++) {
        char last = partial->data[end - 1];
        bool is_cut = (is_last && end == partial->length) || end - begin == LONGEST_LOG_LINE ||
                      (last == '\r' && partial->data[end] != '\n');
        if (last == '\n' || (journal != JOURNAL_EVENTS && is_cut)) {
            reader->watching->line(reader->watching->context, journal, partial->data + begin, end - begin);
            begin = end;
        }
    }
    text_consume(partial, begin);
}

static void set_offset(struct reader *reader, uint32_t journal, uint64_t offset)
{
    for (WatchRequest *request = &reader->request; request->n_offsets <= journal;
         (void)APPEND(request->offsets, request->n_offsets))
        reader->partial_lines =
            memory_grow(reader->partial_lines, request->n_offsets, sizeof *reader->partial_lines);
    reader->request.offsets[journal] = offset;
}

static void take_text(struct reader *reader, const JobUpdate *update)
{
    set_offset(reader, update->journal, update->offset);
    for (size_t piece = 0, done = 0, size; done < update->text.len; piece++, done += size) {
        bool has_time = piece < size_min(update->n_piece_bytes, update->n_piece_times);
        size = size_min(has_time ? update->piece_bytes[piece] : SIZE_MAX, update->text.len - done);
        struct partial_line *line = &reader->partial_lines[update->journal];
        line->time = has_time ? update->piece_times[piece] : 0;
        text_append(&line->text, update->text.data + done, size);
        pass_lines(reader, update->journal, reader->watching->is_unbuffered);
    }
}

static enum status take_update(void *context, const void *message, struct error *err)
{
    (void)err;
    struct reader *reader = context;
    const JobUpdate *update = message;
    reader->was_answered = true;
    if (update->info && !reader->watching->info) {
        reader->watching->info = message_copy(update->info);
        reader->watching->outcome = status_from_wire(update->status);
    }
    if (update->offset > 0)
        take_text(reader, update);

    if (update->complete_until == INT64_MAX) /* from here on, the offsets say all */
        reader->request.tail_case = WATCH_REQUEST__TAIL__NOT_SET;
    if (reader->watching->complete)
        reader->watching->complete(reader->watching->context, update->complete_until);
    return STATUS_OK;
}

static enum status read_until_done(struct client *client, struct reader *reader, struct error *err)
{
    const struct watching *watching = reader->watching;
    for (;;) {
        struct exchange exchange = {.take = take_update, .context = reader};
        reader->was_answered = false;
        exchange_start(&exchange, client, "Watch", &reader->request);
        enum status status =
            exchange_wait(&exchange, watching->deadline ? watching->deadline : LOOP_FOR_EVER, err);
        if (watching->info)
            return STATUS_OK;

        int64_t now = clock_milliseconds();
        reader->answered_at = reader->was_answered ? now : reader->answered_at;
        bool may_reconnect = watching->follows && reader->answered_at &&
                             now - reader->answered_at < SCHEDULER_TIMEOUT_MS &&
                             !contact_is_private(&client->contact);
        if (status != STATUS_BROKEN || !may_reconnect)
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
    reader.request.is_merged = watching->complete != NULL;
    reader.request.tail_case =
        watching->last_lines ? WATCH_REQUEST__TAIL_LAST_LINES : WATCH_REQUEST__TAIL__NOT_SET;
    reader.request.last_lines = watching->last_lines ? *watching->last_lines : 0;
    for (uint32_t journal = 0; journal < watching->offset_count; journal++)
        set_offset(&reader, journal, watching->offsets[journal]);

    enum status status = read_until_done(client, &reader, err);
    for (uint32_t journal = 0; journal < reader.request.n_offsets; journal++) {
        pass_lines(&reader, journal, true);
        text_free(&reader.partial_lines[journal].text);
    }
    free(reader.partial_lines);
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
