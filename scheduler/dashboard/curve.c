/* The lines are the scheduler's own, so their numbers are picked out by name: a JSON parser is ten times
 * slower. */
#include "scheduler/dashboard/curve.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "scheduler/dashboard/json_values.h"
#include "scheduler/storage/results.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define OPENING "{\"event\": \""
#define KEY(name) "\"" name "\": "

enum { MAX_MARKS = 500, MAX_PROFILES = 1024, MAX_LOGGED = 1000, MAX_NAME_BYTES = 256 };
enum { BLOCK_BYTES = 1 << 20, BLOCKS_AT_ONCE = 32, END_BYTES = 64 << 10 };

/* A job may log a metric for each of its tensors. The later ones get fewer spans, to hold it to 16 MiB. */
enum { MAX_SPANS = 1000, DETAILED_LOGGED = 100, MAX_LATER_SPANS = 250 };

enum field { LOSS, VAL_LOSS, VAL_ACCURACY, RATE, LR, GRAD_NORM, LOSS_SCALE, WORLD_SIZE, FIELD_COUNT };
enum source { FROM_STEP = 1, FROM_VALIDATION };

static const struct {
    const char *name, *key;
    enum source source;
} fields[FIELD_COUNT] = {
    [LOSS] = {"loss", KEY("loss"), FROM_STEP},
    [VAL_LOSS] = {"val_loss", KEY("val_loss"), FROM_VALIDATION},
    [VAL_ACCURACY] = {"val_accuracy", KEY("val_accuracy"), FROM_VALIDATION},
    [RATE] = {.name = "samples_per_second"},
    [LR] = {"lr", KEY("lr"), FROM_STEP},
    [GRAD_NORM] = {"grad_norm", KEY("grad_norm"), FROM_STEP},
    [LOSS_SCALE] = {"loss_scale", KEY("loss_scale"), FROM_STEP},
    [WORLD_SIZE] = {"world_size", KEY("world_size"), FROM_STEP},
};

/* NULL if the line lacks that key. */
static const char *text_after(const char *line, const char *key)
{
    const char *found = strstr(line, key);
    return found ? found + strlen(key) : NULL;
}

/* NaN for null, and for no text. */
static double number_at(const char *text)
{
    return text && *text != 'n' ? strtod(text, NULL) : NAN;
}

/* Negative if it has none. */
static int64_t step_of(const char *line)
{
    const char *text = text_after(line, KEY("step"));
    return text ? strtoll(text, NULL, 10) : -1;
}

static void add_fields(struct curve *curve, enum source source, int64_t step, const char *line)
{
    for (size_t i = 0; step >= 0 && i < FIELD_COUNT; i++) {
        const char *text = fields[i].source == source ? text_after(line, fields[i].key) : NULL;
        if (text)
            series_add(curve->series[i], step, number_at(text));
    }
}

static void roll_back(struct curve *curve, int64_t step)
{
    for (size_t i = 0; step >= 0 && i < curve->series_count; i++)
        series_roll_back(curve->series[i], step);
    if (step >= 0 && step < curve->step)
        curve->step = step;
}

static void add_step(struct curve *curve, const char *line)
{
    int64_t step = step_of(line);
    if (step < 0)
        return;
    if (step <= curve->step)
        roll_back(curve, step - 1);
    add_fields(curve, FROM_STEP, step, line);

    double time = number_at(text_after(line, KEY("time")));
    bool is_timed = curve->time > 0;
    series_add_rate(curve->series[RATE], step, is_timed ? number_at(text_after(line, KEY("samples"))) : 0,
                    is_timed ? time - curve->time : 0);
    curve->step = step;
    curve->time = time;
}

/* `literal` is a JSON string. NULL if the metric is left out. */
static struct series *start_logged(struct curve *curve, const char *literal)
{
    size_t count = curve->logged.count;
    json_t *name = count < MAX_LOGGED ? json_loads(literal, JSON_DECODE_ANY, NULL) : NULL;
    struct series *series = NULL;
    if (json_is_string(name) && json_string_length(name) <= MAX_NAME_BYTES) {
        series = series_create(string_format("metric:%s", json_string_value(name)),
                               count < DETAILED_LOGGED ? MAX_SPANS : MAX_LATER_SPANS);
        *APPEND(curve->series, curve->series_count) = series;
        string_map_put(&curve->logged, literal)->value = series;
    }
    curve->has_left_out |= !series;
    json_decref(name);
    return series;
}

/* A quote inside the name is escaped, so nothing there can be taken for a key. Cuts the line short. */
static void add_metric(struct curve *curve, char *line)
{
    static const char after_name[] = ", " KEY("value");
    int64_t step = step_of(line);
    const char *literal = text_after(line, KEY("name"));
    char *end = strstr(line, after_name);
    if (step < 0 || !literal || !end)
        return;

    *end = '\0';
    struct series *series = string_map_get(&curve->logged, literal);
    if (series || (series = start_logged(curve, literal)))
        series_add(series, step, number_at(end + strlen(after_name)));
}

static void keep_latest(struct strings *events, const char *line, size_t most)
{
    if (events->count == most) {
        free(events->items[0]);
        memmove(events->items, events->items + 1, --events->count * sizeof *events->items);
    }
    strings_add(events, string_copy(line));
}

static void add_rollback(struct curve *curve, const char *line)
{
    roll_back(curve, step_of(line));
    keep_latest(&curve->marks, line, MAX_MARKS);
}

static bool is_event(const char *line, const char *opening)
{
    return strncmp(line, opening, strlen(opening)) == 0;
}

static void add_line(struct curve *curve, char *line)
{
    if (is_event(line, OPENING "step\""))
        add_step(curve, line);
    else if (is_event(line, OPENING "metric\""))
        add_metric(curve, line);
    else if (is_event(line, OPENING "validation\""))
        add_fields(curve, FROM_VALIDATION, step_of(line), line);
    else if (is_event(line, OPENING "rollback\""))
        add_rollback(curve, line);
    else if (is_event(line, OPENING "membership\"") || is_event(line, OPENING "restart\"") ||
             is_event(line, OPENING "move\"") || is_event(line, OPENING "resize\""))
        keep_latest(&curve->marks, line, MAX_MARKS);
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
    for (size_t i = curve->series_count; i < FIELD_COUNT; i++)
        *APPEND(curve->series, curve->series_count) = series_create(string_copy(fields[i].name), MAX_SPANS);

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

double curve_loss(const struct curve *curve)
{
    return curve->series[LOSS]->latest;
}

double curve_rate(const struct curve *curve)
{
    enum { LATEST_SPANS = 50, PATIENCE_SECONDS = 10, PATIENCE_STEPS = 3 };
    if (curve->series[RATE]->count == 0)
        return NAN;
    struct span latest = series_tail(curve->series[RATE], LATEST_SPANS);

    double idle = clock_unix_seconds() - curve->time;
    double step_seconds = latest.weight / (double)(latest.last - latest.first + 1);
    return idle > PATIENCE_SECONDS + PATIENCE_STEPS * step_seconds ? 0 : latest.sum / latest.weight;
}

static void write_names(const struct curve *curve, struct text *out)
{
    text_printf(out, ", \"has_left_out\": %s, \"names\": [", curve->has_left_out ? "true" : "false");
    for (size_t i = 0, written = 0; i < curve->series_count; i++)
        if (curve->series[i]->count > 0)
            write_json_string(written++ ? ", " : "", curve->series[i]->name, out);
    text_printf(out, "]");
}

static void write_series(const struct curve *curve, const struct strings *wanted, struct text *out)
{
    text_printf(out, ", \"series\": [");
    for (size_t i = 0, written = 0; i < curve->series_count; i++) {
        if (curve->series[i]->count > 0 && strings_have(wanted, curve->series[i]->name)) {
            text_printf(out, "%s", written++ ? ", " : "");
            series_write_json(curve->series[i], out);
        }
    }
    text_printf(out, "]");
}

static void write_events(const char *name, const struct strings *events, struct text *out)
{
    text_printf(out, ", \"%s\": [", name);
    for (size_t i = 0; i < events->count; i++)
        text_printf(out, "%s%s", i ? ", " : "", events->items[i]);
    text_printf(out, "]");
}

void curve_write_json(const struct curve *curve, const struct strings *wanted, struct text *out)
{
    write_json_number(", \"rate\": ", curve_rate(curve), out);
    write_names(curve, out);
    write_series(curve, wanted, out);
    write_events("marks", &curve->marks, out);
    write_events("profiles", &curve->profiles, out);
}

void curve_free(struct curve *curve)
{
    for (size_t i = 0; i < curve->series_count; i++)
        series_destroy(curve->series[i]);
    free(curve->series);
    string_map_free(&curve->logged, NULL);
    strings_free(&curve->marks);
    strings_free(&curve->profiles);
    *curve = (struct curve){0};
}
