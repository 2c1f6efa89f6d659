/* Shows a job's events on stderr: a bar on a terminal, plain lines in a pipe. */
#pragma once

#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

struct progress {
    int64_t total_steps, log_every; /* the first is 0 if it is not known */
    bool passes_output;             /* what workers write goes to our stdout and stderr as it is */
    struct json_t *metric_steps;    /* by name, when each was last logged */
    bool is_terminal;
    int64_t drawn_at; /* when the bar was last drawn */
    bool is_drawn;

    /* A full pipe or a paused terminal must not delay an interrupt. While output is blocked, `on_wake` is
     * called whenever `wake_fd` is readable. Once `is_interrupted` is set, output that a reader is slow to
     * take is dropped. */
    int wake_fd;
    void (*on_wake)(void *context);
    void *context;
    bool is_interrupted, has_stalled[2]; /* stdout, stderr */
    int stdout_errno;                    /* once what was passed there could not be written */

    bool has_trained; /* a group has formed */
    bool is_mid_line; /* of the output that was passed, so the bar would draw over it */
    int64_t step, epoch;
    double loss;
    double time;                    /* of the latest step, in Unix seconds */
    double samples, seconds, steps; /* recent totals, which decay exponentially */
    struct text validation;         /* the latest, in words */
};

void progress_start(struct progress *progress, int64_t total_steps, int64_t log_every);
/* For a `struct watching`, with the progress as its context. */
void progress_line(void *context, uint32_t journal, const char *text, size_t length);

/* Prints a line above the bar. */
void progress_print(struct progress *progress, const char *format, ...) PRINTF_LIKE(2);

/* Takes the bar away. */
void progress_clear(struct progress *progress);

void progress_free(struct progress *progress);
