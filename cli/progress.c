#include "cli/progress.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"

#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { REDRAW_MS = 100, INTERRUPTED_WAIT_MS = 500, MIN_BAR = 8, MAX_BAR = 30 };
enum { SAFE_WRITE_BYTES = 256 }; /* that a pipe or a terminal with any room takes without waiting */

static const double rate_memory_seconds = 5;

void progress_start(struct progress *progress, int64_t total_steps, int64_t log_every)
{
    const char *terminal = getenv("TERM");
    *progress = (struct progress){
        .total_steps = total_steps,
        .metric_steps = json_object(),
        .wake_fd = -1,
        .log_every = log_every,
        .is_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
    };
}

void progress_free(struct progress *progress)
{
    json_decref(progress->metric_steps);
    text_free(&progress->validation);
}

/* Returns an errno, or 0 even if it dropped some because the reader was slow. */
static int emit_to(struct progress *progress, int fd, const char *string, size_t left)
{
    bool *has_stalled = &progress->has_stalled[fd == STDERR_FILENO];
    while (left > 0) {
        struct pollfd ends[] = {{fd, POLLOUT, 0}, {progress->wake_fd, POLLIN, 0}};
        if (poll(ends, COUNT_OF(ends),
                 *has_stalled               ? 0
                 : progress->is_interrupted ? INTERRUPTED_WAIT_MS
                                            : -1) == 0) {
            *has_stalled = true;
            return 0;
        }
        if (ends[1].revents)
            progress->on_wake(progress->context);
        if (ends[0].revents & ~POLLOUT)
            return ends[0].revents & POLLERR ? EPIPE : 0;

        ssize_t length = ends[0].revents ? write(fd, string, size_min(left, SAFE_WRITE_BYTES)) : 0;
        if (length < 0 && errno != EAGAIN && errno != EINTR)
            return errno;
        string += length > 0 ? length : 0;
        left -= length > 0 ? (size_t)length : 0;
    }
    return 0;
}

static void emit(struct progress *progress, const char *string)
{
    emit_to(progress, STDERR_FILENO, string, strlen(string));
}

static void describe_step(const struct progress *progress, struct text *out)
{
    text_printf(out, "step %" PRId64, progress->step);
    if (progress->total_steps > 0)
        text_printf(out, "/%" PRId64, progress->total_steps);
    text_printf(out, "  epoch %" PRId64 "  loss %#.4g", progress->epoch, progress->loss);
    if (progress->seconds <= 0 || progress->total_steps == 0)
        return;

    double left =
        ceil((double)(progress->total_steps - progress->step) * progress->seconds / progress->steps);
    text_printf(out, "  %.0f samples/s  ", progress->samples / progress->seconds);
    if (left >= 3600)
        text_printf(out, "%.0fh%02.0fm left", floor(left / 3600), floor(fmod(left, 3600) / 60));
    else
        text_printf(out, "%.0f:%02.0f left", floor(left / 60), fmod(left, 60));
}

static void draw(struct progress *progress)
{
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    int columns = (window.ws_col ? window.ws_col : 80) - 1;

    struct text words = {0}, line = {0};
    text_printf(&line, "\r");
    describe_step(progress, &words);
    int width = columns - (int)words.length - 3;
    width = width > MAX_BAR ? MAX_BAR : width;
    if (width >= MIN_BAR && progress->total_steps > 0) {
        double filled = width * (double)progress->step / (double)progress->total_steps;
        for (int i = 0; i < width; i++)
            text_printf(&line, "%s%c%s", i ? "" : "[",
                        i + 1 <= filled ? '='
                        : i <= filled   ? '>'
                                        : ' ',
                        i + 1 < width ? "" : "] ");
    }
    text_printf(&line, "%s", text_string(&words));
    text_truncate(&line, 1 + (size_t)columns);
    text_printf(&line, "\033[K");

    emit(progress, line.data);
    progress->is_drawn = true;
    progress->drawn_at = clock_milliseconds();
    text_free(&line);
    text_free(&words);
}

void progress_clear(struct progress *progress)
{
    if (progress->is_drawn)
        emit(progress, "\r\033[K");
    progress->is_drawn = false;
}

void progress_print(struct progress *progress, const char *format, ...)
{
    struct text line = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&line, format, arguments);
    va_end(arguments);
    text_printf(&line, "\n");

    bool was_drawn = progress->is_drawn && progress->step > 0;
    progress_clear(progress);
    emit(progress, line.data);
    if (was_drawn)
        draw(progress);
    text_free(&line);
}

static double number_in(const json_t *event, const char *key)
{
    const json_t *value = json_object_get(event, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static const char *string_in(const json_t *event, const char *key)
{
    const char *value = json_string_value(json_object_get(event, key));
    return value ? value : "";
}

static void show_step(struct progress *progress, const json_t *event)
{
    double elapsed = number_in(event, "time") - progress->time;
    if (progress->step > 0 && elapsed > 0) {
        double decay = exp(-elapsed / rate_memory_seconds);
        progress->samples = progress->samples * decay + number_in(event, "samples");
        progress->seconds = progress->seconds * decay + elapsed;
        progress->steps = progress->steps * decay + 1;
    }
    progress->time = number_in(event, "time");
    progress->step = json_integer_value(json_object_get(event, "step"));
    progress->epoch = json_integer_value(json_object_get(event, "epoch"));
    progress->loss = number_in(event, "loss");

    bool is_last = progress->step == progress->total_steps;
    if (progress->is_terminal && !progress->is_mid_line &&
        (is_last || clock_milliseconds() - progress->drawn_at >= REDRAW_MS))
        draw(progress);
    if (!progress->is_terminal && (is_last || progress->step % progress->log_every == 0)) {
        struct text line = {0};
        describe_step(progress, &line);
        progress_print(progress, "%s", text_string(&line));
        text_free(&line);
    }
}

static void show_validation(struct progress *progress, const json_t *event)
{
    text_truncate(&progress->validation, 0);
    text_printf(&progress->validation, "val_loss %#.4g", number_in(event, "val_loss"));
    if (json_object_get(event, "val_accuracy"))
        text_printf(&progress->validation, "  val_accuracy %.4f", number_in(event, "val_accuracy"));
    progress_print(progress, "epoch %.0f  %s", number_in(event, "epoch"), progress->validation.data);
}

static void show_membership(struct progress *progress, const json_t *event)
{
    const json_t *workers = json_object_get(event, "workers");
    const char *reason = string_in(event, "reason"),
               *device = string_in(json_array_get(workers, 0), "device");
    size_t count = json_array_size(workers);
    int64_t log_every = json_integer_value(json_object_get(event, "log_every"));
    progress->log_every = log_every > 0 ? log_every : progress->log_every;
    progress->has_trained = true;

    struct text line = {0};
    if (strcmp(reason, "start") != 0)
        text_printf(&line, "after step %.0f, %s; ", number_in(event, "step"), reason);
    text_printf(&line, "training on %zu worker%s, device %.*s, backend %s", count, count == 1 ? "" : "s",
                (int)strcspn(device, ":"), device, string_in(event, "backend"));
    progress_print(progress, "%s", line.data);
    text_free(&line);
}

/* A metric that comes with every step is shown only every log_every steps. */
static void show_metric(struct progress *progress, const json_t *event)
{
    const char *name = string_in(event, "name");
    int64_t step = json_integer_value(json_object_get(event, "step"));
    bool is_frequent = number_in(progress->metric_steps, name) >= (double)step - 1;
    json_object_set_new(progress->metric_steps, name, json_integer(step));

    if (!is_frequent || step % progress->log_every == 0 || step == progress->total_steps)
        progress_print(progress, "step %" PRId64 "  %s %.6g", step, name, number_in(event, "value"));
}

static void show_event(struct progress *progress, const char *json, size_t length)
{
    json_t *event = json_loadb(json, length, 0, NULL);
    const char *kind = string_in(event, "event");
    if (strcmp(kind, "step") == 0)
        show_step(progress, event);
    else if (strcmp(kind, "validation") == 0)
        show_validation(progress, event);
    else if (strcmp(kind, "membership") == 0)
        show_membership(progress, event);
    else if (strcmp(kind, "metric") == 0)
        show_metric(progress, event);
    else if (strcmp(kind, "rollback") == 0)
        progress_print(progress, "no copy of some state is left; rolling back to step %.0f",
                       number_in(event, "step"));
    else if (strcmp(kind, "avoid") == 0)
        progress_print(progress, "avoiding node %s for %gs: %s", string_in(event, "node"),
                       number_in(event, "seconds"), string_in(event, "reason"));
    json_decref(event);
}

/* A worker's own progress bar stays on one line, as ours does. */
static void show_log_line(struct progress *progress, uint32_t rank, const char *text, size_t length)
{
    char last = text[length - 1];
    int shown = (int)length - (last == '\n' || last == '\r');
    if (last == '\r' && progress->is_terminal) {
        char *line = string_format("\r[rank %u] %.*s\033[K", rank, shown, text);
        emit(progress, line);
        free(line);
        progress->is_drawn = true;
    } else if (last != '\r' || shown > 0) {
        progress_print(progress, "[rank %u] %.*s", rank, shown, text);
    }
}

static void pass_output(struct progress *progress, bool is_stderr, const char *text, size_t length)
{
    progress_clear(progress);
    progress->is_mid_line = text[length - 1] != '\n';
    if (is_stderr)
        emit_to(progress, STDERR_FILENO, text, length);
    else if (!progress->stdout_errno)
        progress->stdout_errno = emit_to(progress, STDOUT_FILENO, text, length);
}

void progress_line(void *context, uint32_t journal, const char *text, size_t length)
{
    struct progress *progress = context;
    if (journal == JOURNAL_EVENTS)
        show_event(progress, text, length);
    else if (progress->passes_output)
        pass_output(progress, journal_is_stderr(journal), text, length);
    else
        show_log_line(progress, journal_rank(journal), text, length);
}
