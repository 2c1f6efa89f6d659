/* The lines are the scheduler's own, so their numbers are picked out by name: a JSON parser is ten times
 * slower. */
#include "scheduler/dashboard/curve.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "scheduler/storage/results.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OPENING "{\"event\": \""

enum { MAX_SPANS = 1000, MAX_EVENTS = 500, MAX_PROFILES = 1024 };
enum { BLOCK_BYTES = 1 << 20, BLOCKS_AT_ONCE = 48, END_BYTES = 64 << 10 };

/* NaN for null. */
static double number_after(const char *line, const char *key)
{
    const char *found = strstr(line, key);
    return found && found[strlen(key)] != 'n' ? strtod(found + strlen(key), NULL) : NAN;
}

static void merge(struct span *into, const struct span *next)
{
    into->last = next->last;
    into->loss += next->loss;
    into->least = fmin(into->least, next->least);
    into->most = fmax(into->most, next->most);
    into->losses += next->losses;
    into->samples += next->samples;
    into->seconds += next->seconds;
}

static void add_span(struct curve *curve, struct span span)
{
    if (curve->count > 0 &&
        curve->spans[curve->count - 1].first >> curve->doublings == span.first >> curve->doublings)
        merge(&curve->spans[curve->count - 1], &span);
    else
        curve->spans[curve->count++] = span;
}

static void add_step(struct curve *curve, const char *line)
{
    double time = number_after(line, "\"time\": "), loss = number_after(line, "\"loss\": "),
           step = number_after(line, "\"step\": ");
    if (!(step >= 0 && step < 0x1p53))
        return;
    while (curve->count > 0 && curve->spans[curve->count - 1].first >= (int64_t)step) /* after a rollback */
        curve->count--;
    while (curve->count == MAX_SPANS) {
        curve->doublings++;
        curve->count = 0;
        for (size_t i = 0; i < MAX_SPANS; i++)
            add_span(curve, curve->spans[i]);
    }

    bool is_timed = curve->time > 0;
    add_span(curve, (struct span){(int64_t)step, (int64_t)step, isnan(loss) ? 0 : loss, loss, loss,
                                  !isnan(loss), is_timed ? number_after(line, "\"samples\": ") : 0,
                                  is_timed ? time - curve->time : 0});
    curve->time = time;
    curve->latest_loss = loss;
}

static void keep_latest(struct strings *events, const char *line, size_t most)
{
    if (events->count == most) {
        free(events->items[0]);
        memmove(events->items, events->items + 1, --events->count * sizeof *events->items);
    }
    strings_add(events, string_copy(line));
}

static void add_validation(struct curve *curve, const char *line)
{
    struct strings *kept = &curve->validations;
    if (kept->count == MAX_EVENTS) {
        for (size_t i = 0; i < MAX_EVENTS; i += 2) {
            free(kept->items[i + 1]);
            kept->items[i / 2] = kept->items[i];
        }
        kept->count /= 2;
        curve->thinnings++;
    }
    if (curve->validations_seen++ % ((size_t)1 << curve->thinnings) == 0)
        strings_add(kept, string_copy(line));
}

static bool is_event(const char *line, const char *opening)
{
    return strncmp(line, opening, strlen(opening)) == 0;
}

static void add_line(struct curve *curve, const char *line)
{
    if (is_event(line, OPENING "step\""))
        add_step(curve, line);
    else if (is_event(line, OPENING "validation\""))
        add_validation(curve, line);
    else if (is_event(line, OPENING "membership\"") || is_event(line, OPENING "rollback\""))
        keep_latest(&curve->marks, line, MAX_EVENTS);
    else if (is_event(line, OPENING "profile\""))
        keep_latest(&curve->profiles, line, MAX_PROFILES);
}

/* Returns whether the block was full. */
static bool read_block(struct curve *curve, const char *folder, char *block)
{
    size_t length = results_read(folder, JOURNAL_EVENTS, curve->offset, block, BLOCK_BYTES);
    char *line = block;
    for (char *end; (end = memchr(line, '\n', length - (size_t)(line - block))); line = end + 1) {
        *end = '\0';
        add_line(curve, line);
    }
    curve->offset += line == block && length == BLOCK_BYTES ? length : (size_t)(line - block);
    return length == BLOCK_BYTES;
}

bool curve_read(struct curve *curve, const char *folder)
{
    if (results_size(folder, JOURNAL_EVENTS) < curve->offset)
        curve_free(curve);
    if (!curve->spans)
        curve->spans = memory_new(MAX_SPANS, sizeof *curve->spans);

    char *block = memory_new(BLOCK_BYTES, 1);
    bool has_more = true;
    for (int i = 0; has_more && i < BLOCKS_AT_ONCE; i++)
        has_more = read_block(curve, folder, block);
    free(block);
    return !has_more;
}

void curve_read_end(struct curve *curve, const char *folder)
{
    size_t size = results_size(folder, JOURNAL_EVENTS);
    curve->offset = size - size_min(size, END_BYTES); /* the part of a line that this leaves is no event */
    curve_read(curve, folder);
}

double curve_rate(const struct curve *curve)
{
    enum { LATEST_SPANS = 50, PATIENCE_SECONDS = 10, PATIENCE_STEPS = 3 };
    if (curve->count == 0)
        return NAN;
    const struct span *next = curve->spans + curve->count - size_min(curve->count, LATEST_SPANS);
    struct span latest = *next++;
    while (next < curve->spans + curve->count)
        merge(&latest, next++);

    double idle = (double)clock_unix_microseconds() / 1e6 - curve->time;
    double step_seconds = latest.seconds / (double)(latest.last - latest.first + 1);
    return idle > PATIENCE_SECONDS + PATIENCE_STEPS * step_seconds ? 0 : latest.samples / latest.seconds;
}

static void write_number(const char *separator, double number, struct text *out)
{
    if (isfinite(number))
        text_printf(out, "%s%.6g", separator, number);
    else
        text_printf(out, "%snull", separator);
}

static void write_events(const char *name, const struct strings *events, struct text *out)
{
    text_printf(out, ", \"%s\": [", name);
    for (size_t i = 0; i < events->count; i++)
        text_printf(out, "%s%s", i ? ", " : "", events->items[i]);
    text_printf(out, "]");
}

void curve_write_json(const struct curve *curve, struct text *out)
{
    write_number(", \"rate\": ", curve_rate(curve), out);
    text_printf(out, ", \"spans\": [");
    for (const struct span *span = curve->spans; span < curve->spans + curve->count; span++) {
        text_printf(out, "%s{\"step\": %" PRId64, span > curve->spans ? ", " : "", span->last);
        write_number(", \"loss\": ", span->loss / span->losses, out);
        write_number(", \"least\": ", span->least, out);
        write_number(", \"most\": ", span->most, out);
        write_number(", \"rate\": ", span->samples / span->seconds, out);
        text_printf(out, "}");
    }
    text_printf(out, "]");
    write_events("marks", &curve->marks, out);
    write_events("validations", &curve->validations, out);
    write_events("profiles", &curve->profiles, out);
}

void curve_free(struct curve *curve)
{
    free(curve->spans);
    strings_free(&curve->marks);
    strings_free(&curve->validations);
    strings_free(&curve->profiles);
    *curve = (struct curve){0};
}
