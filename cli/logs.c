/* `troupe logs`. The scheduler sends the ranks' oldest text first, and says up to when it has sent all. Lines
 * wait in a heap until then, so memory does not grow with the logs. */
#include "base/memory.h"
#include "cli/remote.h"
#include "cli/table.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct line {
    int64_t time;
    uint64_t serial; /* of its arrival */
    uint32_t journal;
    size_t length;
    char text[];
};

struct merger {
    struct client *client;
    struct watching watching;
    bool names_ranks, shows_times;

    struct line **heap;
    size_t heap_count;
    uint64_t arrivals;
    int64_t *latest; /* by journal: its lines keep their order, even if a node's clock went back */
    size_t journal_count;

    /* With --tail, a ring of the last lines, until all that was there at the start has come. */
    bool is_tailing;
    uint64_t tail_size, tail_seen;
    struct line **tail;
    size_t tail_count;
};

/* Printing */

/* Frees it. */
static void print_line(const struct merger *merger, struct line *line)
{
    if (merger->shows_times && line->time > 0)
        printf("%s.%03d ", format_date((double)line->time / 1e6, true).string,
               (int)(line->time / 1000 % 1000));
    if (merger->names_ranks)
        printf("[rank %u] ", journal_rank(line->journal));
    fwrite(line->text, 1, line->length, stdout);
    if ((merger->names_ranks || merger->shows_times) && line->text[line->length - 1] != '\n')
        putchar('\n');
    free(line);
}

static void keep_in_tail(struct merger *merger, struct line *line)
{
    if (merger->tail_size == 0) {
        free(line);
        return;
    }

    size_t at = merger->tail_seen++ % merger->tail_size;
    if (at == merger->tail_count)
        (void)APPEND(merger->tail, merger->tail_count);
    free(merger->tail[at]);
    merger->tail[at] = line;
}

static void print_tail(struct merger *merger)
{
    for (size_t i = 0; i < merger->tail_count; i++)
        print_line(merger, merger->tail[(merger->tail_seen + i) % merger->tail_count]);
    merger->tail_count = 0;
    merger->is_tailing = false;
}

/* Merging */

static bool is_older(const struct line *a, const struct line *b)
{
    return a->time != b->time ? a->time < b->time : a->serial < b->serial;
}

static void heap_push(struct merger *merger, struct line *line)
{
    size_t at = merger->heap_count;
    (void)APPEND(merger->heap, merger->heap_count);
    for (; at > 0 && is_older(line, merger->heap[(at - 1) / 2]); at = (at - 1) / 2)
        merger->heap[at] = merger->heap[(at - 1) / 2];
    merger->heap[at] = line;
}

static struct line *heap_pop(struct merger *merger)
{
    struct line **heap = merger->heap, *oldest = heap[0], *last = heap[--merger->heap_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < merger->heap_count; at = child) {
        child += child + 1 < merger->heap_count && is_older(heap[child + 1], heap[child]);
        if (!is_older(heap[child], last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return oldest;
}

static void take_line(void *context, uint32_t journal, const char *text, size_t length)
{
    struct merger *merger = context;
    while (merger->journal_count <= journal)
        (void)APPEND(merger->latest, merger->journal_count);
    if (merger->watching.time > merger->latest[journal])
        merger->latest[journal] = merger->watching.time;

    struct line *line = memory_new(1, sizeof *line + length);
    *line = (struct line){merger->latest[journal], merger->arrivals++, journal, length};
    memcpy(line->text, text, length);
    heap_push(merger, line);
}

static void release_lines(struct merger *merger, int64_t until)
{
    while (merger->heap_count > 0 && merger->heap[0]->time <= until) {
        if (merger->is_tailing)
            keep_in_tail(merger, heap_pop(merger));
        else
            print_line(merger, heap_pop(merger));
    }
}

/* Unless it follows the job, the lines that have no ending are yet to come, and a tail waits for them. */
static void take_completion(void *context, int64_t until)
{
    struct merger *merger = context;
    if ((until < INT64_MAX && !merger->is_tailing) || merger->watching.follows)
        release_lines(merger, until);
    if (until == INT64_MAX && merger->watching.follows) {
        print_tail(merger);
        fflush(stdout);
    }
    merger->client->is_abandoned = ferror(stdout); /* as when `head` has had enough */
}

static enum status read_options(const struct arguments *arguments, struct merger *merger, struct error *err)
{
    const char *const *values = arguments->values;
    int64_t rank = -1, tail = 0;
    enum status status = argument_integer("--rank", values[FLAG_RANK], 0, UINT16_MAX, &rank, err);
    if (status == STATUS_OK)
        status = argument_integer("--tail", values[FLAG_TAIL], 0, INT64_MAX, &tail, err);

    merger->names_ranks = rank < 0;
    merger->shows_times = values[FLAG_TIMESTAMPS] != NULL;
    merger->is_tailing = values[FLAG_TAIL] != NULL;
    merger->tail_size = (uint64_t)tail;
    merger->watching.last_lines = merger->is_tailing ? &merger->tail_size : NULL;
    merger->watching.follows = values[FLAG_FOLLOW] != NULL;
    merger->watching.first_journal = rank < 0 ? JOURNAL_FIRST_LOG : journal_of_rank((uint32_t)rank, false);
    merger->watching.end_journal = rank < 0 ? UINT32_MAX : journal_of_rank((uint32_t)rank + 1, false);
    return status;
}

static enum status print_logs(struct remote *remote, struct error *err)
{
    struct merger merger = {&remote->client, .watching = {remote->job, .complete = take_completion,
                                                          .line = take_line, .context = &merger}};
    struct watching *watching = &merger.watching;
    enum status status = read_options(remote->arguments, &merger, err);
    if (status == STATUS_OK)
        status = client_watch(&remote->client, watching, err);
    release_lines(&merger, INT64_MAX);
    print_tail(&merger);

    if (status == STATUS_OK && journal_rank(watching->first_journal) >= watching->info->max_workers)
        status = error_set(err, STATUS_INVALID, "--rank: job %u has no rank above %lld", remote->job,
                           (long long)watching->info->max_workers - 1);
    message_free(watching->info);
    free(merger.heap);
    free(merger.latest);
    free(merger.tail);
    return remote->client.is_abandoned ? STATUS_OK : status;
}

const struct command command_logs = {
    .name = "logs",
    .usage = "JOB [--follow] [--rank N] [--tail N] [--timestamps]",
    .summary = "prints what its workers wrote",
    .details =
        "Prints what a job's workers wrote to stdout and stderr, in the order of time, each line after its rank.",
    .flags = TAKES(FOLLOW) | TAKES(RANK) | TAKES(TAIL) | TAKES(TIMESTAMPS) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = print_logs,
    .names_jobs = NAMES_NEWEST,
};
