#include "scheduler/dashboard/series.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "scheduler/dashboard/json_values.h"

#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

struct series *series_create(char *name, size_t max_spans)
{
    struct series *series = memory_new(1, sizeof *series);
    series->name = name;
    series->max_spans = max_spans;
    series->latest = NAN;
    return series;
}

static double mean_of(const struct span *span)
{
    return span->weight > 0 ? span->sum / span->weight : NAN;
}

static void merge(struct span *into, const struct span *next)
{
    into->last = next->last > into->last ? next->last : into->last;
    into->sum += next->sum;
    into->weight += next->weight;
    into->least = fmin(into->least, next->least);
    into->most = fmax(into->most, next->most);
}

/* A value that comes late joins the last span too, so that the spans stay in order. */
static bool joins_last(const struct series *series, int64_t step)
{
    return series->count > 0 &&
           step >> series->doublings <= series->spans[series->count - 1].first >> series->doublings;
}

static void double_spans(struct series *series)
{
    size_t count = series->count;
    series->doublings++;
    series->count = 1;
    for (size_t i = 1; i < count; i++) {
        if (joins_last(series, series->spans[i].first))
            merge(&series->spans[series->count - 1], &series->spans[i]);
        else
            series->spans[series->count++] = series->spans[i];
    }
}

static void add_span(struct series *series, struct span span)
{
    while (series->count == series->max_spans && !joins_last(series, span.first))
        double_spans(series);
    if (joins_last(series, span.first))
        merge(&series->spans[series->count - 1], &span);
    else
        *APPEND(series->spans, series->count) = span;
    series->latest = mean_of(&span);
}

void series_add(struct series *series, int64_t step, double value)
{
    add_span(series, (struct span){step, step, isnan(value) ? 0 : value, !isnan(value), value, value});
}

void series_add_rate(struct series *series, int64_t step, double amount, double seconds)
{
    add_span(series, (struct span){step, step, amount, seconds, NAN, NAN});
}

void series_roll_back(struct series *series, int64_t step)
{
    if (series->count == 0 || series->spans[series->count - 1].last <= step)
        return;
    while (series->count > 0 && series->spans[series->count - 1].first > step)
        series->count--;

    struct span *last = series->count > 0 ? &series->spans[series->count - 1] : NULL;
    if (last && last->last > step)
        last->last = step;
    series->latest = last ? mean_of(last) : NAN;
}

struct span series_tail(const struct series *series, size_t count)
{
    size_t next = series->count - size_min(series->count, count);
    struct span tail = series->spans[next++];
    while (next < series->count)
        merge(&tail, &series->spans[next++]);
    return tail;
}

void series_write_json(const struct series *series, struct text *out)
{
    write_json_string("{\"name\": ", series->name, out);
    write_json_number(", \"latest\": ", series->latest, out);
    text_printf(out, ", \"points\": [");
    for (size_t i = 0; i < series->count; i++) {
        const struct span *span = &series->spans[i];
        text_printf(out, "%s[%" PRId64, i ? "," : "", span->last);
        write_json_number(",", mean_of(span), out);
        write_json_number(",", span->least, out);
        write_json_number(",", span->most, out);
        text_printf(out, "]");
    }
    text_printf(out, "]}");
}

void series_destroy(struct series *series)
{
    free(series->name);
    free(series->spans);
    free(series);
}
