#include "cli/plugin_outcome.h"

#include "base/memory.h"
#include "base/tree.h"
#include "rpc/job/outputs.h"
#include "worker/checkpoint/checkpoint.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static struct observation *find(const struct outcome *outcome, const char *title)
{
    for (size_t i = 0; i < outcome->count; i++)
        if (strcmp(outcome->items[i].title, title) == 0)
            return &outcome->items[i];
    return NULL;
}

/* Takes `title`. */
static struct observation *observe(struct outcome *outcome, enum observation_kind kind, char *title)
{
    struct observation *found = find(outcome, title);
    if (found) {
        free(title);
        return found;
    }
    found = APPEND(outcome->items, outcome->count);
    *found = (struct observation){title, .kind = kind};
    return found;
}

void outcome_free(struct outcome *outcome)
{
    for (size_t i = 0; i < outcome->count; i++) {
        free(outcome->items[i].title);
        free(outcome->items[i].points);
        text_free(&outcome->items[i].bytes);
    }
    free(outcome->items);
    text_free(&outcome->sizes);
    strings_free(&outcome->pids);
    *outcome = (struct outcome){0};
}

/* Reading */

/* Takes `title`. A value that is not finite is no number in JSON. */
static void add_point(struct outcome *outcome, char *title, const json_t *event, const char *field)
{
    struct observation *series = observe(outcome, OBSERVED_SERIES, title);
    const json_t *value = json_object_get(event, field);
    *APPEND(series->points, series->point_count) =
        (struct point){(int64_t)json_number_value(json_object_get(event, "step")),
                       json_is_number(value) ? json_number_value(value) : NAN};
}

static void read_membership(struct outcome *outcome, const json_t *workers)
{
    for (size_t i = 0; i < json_array_size(workers); i++) {
        char *pid =
            string_format("%.0f", json_number_value(json_object_get(json_array_get(workers, i), "pid")));
        if (strings_have(&outcome->pids, pid))
            free(pid);
        else
            strings_add(&outcome->pids, pid);
    }
    outcome->lost_workers = outcome->pids.count - json_array_size(workers);
    text_printf(&outcome->sizes, "%s%zu", outcome->sizes.length ? ", " : "", json_array_size(workers));
}

static void read_event(struct outcome *outcome, json_t *event)
{
    const char *kind = "", *name = "";
    json_unpack(event, "{s:s, s?s}", "event", &kind, "name", &name);
    if (strcmp(kind, "metric") == 0) {
        add_point(outcome, string_format("the metric %s", name), event, "value");
    } else if (strcmp(kind, "validation") == 0) {
        add_point(outcome, string_copy("val_loss"), event, "val_loss");
    } else if (strcmp(kind, "step") == 0) {
        add_point(outcome, string_copy("the learning rate"), event, "lr");
        add_point(outcome, string_copy("the loss"), event, "loss");
        outcome->last_step = (int64_t)json_number_value(json_object_get(event, "step"));
    } else if (strcmp(kind, "membership") == 0) {
        read_membership(outcome, json_object_get(event, "workers"));
    }
}

static enum status read_events(const char *results, struct outcome *outcome, struct error *err)
{
    char *path = path_join(results, OUTPUT_EVENTS), *rest;
    struct text lines = {0};
    enum status status = file_read(path, SIZE_MAX / 2, &lines, err);
    for (char *line = lines.data ? strtok_r(lines.data, "\n", &rest) : NULL; line;
         line = strtok_r(NULL, "\n", &rest)) {
        json_t *event = json_loads(line, JSON_DECODE_INT_AS_REAL, NULL);
        read_event(outcome, event);
        json_decref(event);
    }
    text_free(&lines);
    free(path);
    return status;
}

struct file_reading {
    const char *results;
    struct outcome *outcome;
};

/* The files that troupe writes itself have names that no callback may use. */
static bool read_file(void *context, const char *name, const struct stat *info)
{
    const struct file_reading *reading = context;
    struct error err;
    bool is_model = strcmp(name, OUTPUT_MODEL) == 0,
         is_callbacks = output_check_name(name, &err) == STATUS_OK;
    if (S_ISREG(info->st_mode) && (is_model || is_callbacks)) {
        char *path = path_join(reading->results, name);
        struct observation *file =
            observe(reading->outcome, is_model ? OBSERVED_DIGEST : OBSERVED_FILE,
                    is_model ? string_copy(OUTCOME_MODEL) : string_format("the file %s", name));
        file_read(path, SIZE_MAX / 2, &file->bytes, &err);
        free(path);
    }
    return is_callbacks;
}

/* A sum over the elements, so it is the same however they are cut into shards. */
static uint64_t digest_tensor_states(const struct checkpoint *checkpoint)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        for (size_t j = 0; j < checkpoint->shards[i].count; j++) {
            const struct stored_tensor *part = &checkpoint->shards[i].tensors[j];
            const char *at = strrchr(part->name, '@');
            if (!at || strncmp(part->name, "callback/", strlen("callback/")) != 0)
                continue;
            uint64_t first = XXH3_64bits(part->name, (size_t)(at - part->name)) + strtoull(at + 1, NULL, 10);
            for (size_t k = 0; k < part->count; k++)
                digest += XXH3_64bits_withSeed(part->data + k * sizeof(float), sizeof(float), first + k);
        }
    }
    return digest;
}

static enum status read_state(const struct checkpoint *checkpoint, struct outcome *outcome, struct error *err)
{
    uint64_t digest = digest_tensor_states(checkpoint);
    text_append(&observe(outcome, OBSERVED_DIGEST, string_copy("its tensor state"))->bytes, &digest,
                sizeof digest);

    const CallbackState *saved = checkpoint->state->callbacks[0];
    struct mapping file = {0};
    enum status status =
        saved->file ? state_files_map(&checkpoint->files, saved->file - 1, &file, err) : STATUS_OK;
    struct text *bytes =
        &observe(outcome, OBSERVED_BYTES, string_copy("the state that it saved last"))->bytes;
    if (file.size + saved->state.len > 0)
        text_append(bytes, saved->file ? file.bytes : saved->state.data, file.size + saved->state.len);
    file_unmap(&file);
    return status;
}

enum status outcome_read(const char *results, struct outcome *out, struct error *err)
{
    *out = (struct outcome){0};
    struct checkpoint checkpoint = {0};
    struct text passed_over = {0};
    enum status status = read_events(results, out, err);
    if (status == STATUS_OK)
        status = tree_walk(results, "", read_file, &(struct file_reading){results, out}, err);
    if (status == STATUS_OK && checkpoint_open_newest(results, &checkpoint, &passed_over, err) == STATUS_OK &&
        checkpoint.state->n_callbacks > 0)
        status = read_state(&checkpoint, out, err);
    checkpoint_close(&checkpoint);
    text_free(&passed_over);
    return status;
}

/* Comparing. Each of these returns a sentence, which the caller frees, or NULL if there is no difference. */

static size_t first_after(const struct observation *series, int64_t step)
{
    size_t i = 0;
    while (i < series->point_count && series->points[i].step <= step)
        i++;
    return i;
}

static char *compare_series(const struct observation *expected, const struct observation *found,
                            const char *title, int64_t after)
{
    size_t i = first_after(expected, after), j = first_after(found, after);
    for (; i < expected->point_count && j < found->point_count; i++, j++) {
        struct point wanted = expected->points[i], got = found->points[j];
        if (wanted.step != got.step)
            break;
        if (wanted.value != got.value && !(isnan(wanted.value) && isnan(got.value)))
            return string_format("%s is %s at step %" PRId64 ", and not %s", title,
                                 format_number(got.value).string, got.step,
                                 format_number(wanted.value).string);
    }

    bool is_missing = i < expected->point_count &&
                      (j == found->point_count || expected->points[i].step < found->points[j].step);
    if (is_missing)
        return string_format("%s lacks a value at step %" PRId64, title, expected->points[i].step);
    return j < found->point_count
               ? string_format("%s has a value too many at step %" PRId64, title, found->points[j].step)
               : NULL;
}

/* A job that resumes has results of its own, so a file there may lack what was appended before. */
static char *compare_bytes(const struct observation *expected, const struct observation *found,
                           bool has_resumed)
{
    const struct text *wanted = &expected->bytes, *got = &found->bytes;
    size_t skipped = has_resumed && expected->kind == OBSERVED_FILE && got->length < wanted->length
                         ? wanted->length - got->length
                         : 0;
    if (wanted->length - skipped == got->length &&
        memcmp(text_string(wanted) + skipped, text_string(got), got->length) == 0)
        return NULL;

    size_t at = 0;
    while (at < wanted->length && at < got->length && wanted->data[at] == got->data[at])
        at++;
    if (expected->kind == OBSERVED_DIGEST)
        return string_format("%s differs", expected->title);
    return found->title ? string_format("%s differs from byte %zu on", expected->title, at)
                        : string_format("%s is missing", expected->title);
}

static void compare(struct comparison comparison, const struct observation *either, struct strings *titles,
                    struct strings *lines)
{
    static const struct observation absent;
    const struct observation *expected = find(comparison.expected, either->title);
    const struct observation *found = find(comparison.found, either->title);
    if (strings_have(titles, either->title) || (!expected && either->kind != OBSERVED_SERIES))
        return;

    char *line = either->kind == OBSERVED_SERIES
                     ? compare_series(expected ? expected : &absent, found ? found : &absent, either->title,
                                      comparison.resumed_step)
                     : compare_bytes(expected, found ? found : &absent, comparison.resumed_step >= 0);
    if (line)
        strings_add(titles, string_copy(either->title));
    if (line && lines)
        strings_add(lines, line);
    else
        free(line);
}

void outcomes_compare(struct comparison comparison, struct strings *titles, struct strings *lines)
{
    for (size_t i = 0; i < comparison.expected->count; i++)
        compare(comparison, &comparison.expected->items[i], titles, lines);
    for (size_t i = 0; i < comparison.found->count; i++)
        compare(comparison, &comparison.found->items[i], titles, lines);
}
