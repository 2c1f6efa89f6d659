/* What early_stopping and best_model share: the best value that a metric has had at an epoch's end. */
#pragma once

#include <troupe/callback.h>

#include <ctype.h>
#include <math.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct monitor {
    const char *name;
    double sign, min_delta; /* times `sign`, less is better */
    const char *file;       /* the file that has the best weights, or "" */

    /* Saved in checkpoints, followed by a description of the metric. Version 1 lacks the description. */
    struct record {
        double best; /* times `sign` */
        int64_t step, epochs_since;
    } record;
};

struct saved_monitor {
    struct record record;
    char subject[512];
};

#define WORD(words) "(^|[^a-z])(" words ")([^a-z]|$)"
#define ENDING(words) "(" words ")([^a-z]|$)"

/* Which way is better, by the metric's name. The first match counts, so rng_loss is a loss. */
static const struct {
    const char *pattern;
    int sign;
} monitor_meanings[] = {
    {WORD("neg|negative|minus|inverse|gain|drop|gap|reduction|improvement|scale|std|var|distance|miss|free|"
          "inaccuracy") "|(^|[^a-z0-9])1 ?-",
     0},
    {ENDING("loss|losses|error|errors|perplexity") "|" WORD("err|r?mse|mae|mape|nll|ppl|wer|cer"), 1},
    {ENDING("acc|accuracy|precision|recall") "|" WORD(
         "f1|f1score|auc|auroc|auprc|m?ap|m?iou|dice|mcc|r2|bleu|rougel?|ndcg|reward"),
     -1},
    {"^((val|valid|validation|test|eval)[_/.])?score ", -1}, /* by convention; a Brier score is not plain */
};

/* 1 if less is better, -1 if more is, and 0 if the name does not tell. */
static inline int monitor_guess_sign(const char *name)
{
    char words[1024]; /* the name, and then again with its CamelCase apart */
    size_t length = (size_t)snprintf(words, sizeof words, "%.300s ", name);
    for (const char *c = name; *c && length + 3 < sizeof words; c++) {
        words[length++] = *c;
        if (islower((unsigned char)c[0]) && isupper((unsigned char)c[1]))
            words[length++] = ' ';
    }
    words[length] = '\0';

    for (size_t i = 0; i < sizeof monitor_meanings / sizeof *monitor_meanings; i++) {
        regex_t pattern;
        if (regcomp(&pattern, monitor_meanings[i].pattern, REG_EXTENDED | REG_ICASE | REG_NOSUB) != 0)
            return 0;
        bool matches = regexec(&pattern, words, 0, NULL, 0) == 0;
        regfree(&pattern);
        if (matches)
            return monitor_meanings[i].sign;
    }
    return 0;
}

/* A plugin's state begins with its monitor, so that it can use these as its hooks. */

static inline troupe_status monitor_create(void **self, size_t size, troupe_options *options)
{
    static const char *const modes[] = {"auto", "min", "max", NULL};
    struct monitor *monitor = *self = calloc(1, size);
    if (!monitor) {
        troupe_fail(options, "out of memory");
        return TROUPE_FAILED;
    }

    monitor->name = troupe_option_text(options, "monitor", "val_loss");
    int mode = troupe_option_choice(options, "mode", modes);
    monitor->sign = mode == 0 ? monitor_guess_sign(monitor->name) : mode == 1 ? 1 : -1;
    if (monitor->sign == 0)
        troupe_option_refuse(options, "mode",
                             "the metric's name does not tell which way is better; set it to min or max");
    monitor->min_delta = troupe_option_number(options, "min_delta", 0, 0, INFINITY);
    monitor->file = "";
    monitor->record = (struct record){.best = INFINITY, .step = -1};
    return TROUPE_OK;
}

static troupe_status monitor_destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static struct saved_monitor monitor_describe(const struct monitor *monitor)
{
    struct saved_monitor saved = {monitor->record, ""};
    snprintf(saved.subject, sizeof saved.subject, "the %s %s%s%s", monitor->sign > 0 ? "least" : "greatest",
             monitor->name, *monitor->file ? " in " : "", monitor->file);
    return saved;
}

static troupe_status monitor_save(void *self, troupe_trainer *trainer)
{
    struct saved_monitor saved = monitor_describe(self);
    troupe_save_state(trainer, &saved, sizeof saved.record + strlen(saved.subject));
    return TROUPE_OK;
}

/* Another metric's record says nothing of this one. */
static troupe_status monitor_load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    struct saved_monitor saved = {0}, ours = monitor_describe(self);
    if (size < sizeof saved.record || size >= sizeof saved)
        return troupe_fail(trainer, "its saved state has %zu bytes, and so is not its own", size);
    memcpy(&saved, state, size);
    if (!*saved.subject || strcmp(saved.subject, ours.subject) == 0)
        ((struct monitor *)self)->record = saved.record;
    else if (troupe_rank(trainer) == 0)
        fprintf(stderr, "the checkpoint kept %s, so the search for %s starts afresh\n", saved.subject,
                ours.subject);
    return TROUPE_OK;
}

static inline bool monitor_is_better(const struct monitor *monitor, double value)
{
    return isfinite(value) && monitor->sign * value < monitor->record.best - monitor->min_delta;
}

/* Leaves `epochs_since` at 0 if this epoch is the best. */
static inline troupe_status monitor_update(struct monitor *monitor, troupe_trainer *trainer)
{
    double value;
    if (!troupe_metric(trainer, monitor->name, &value))
        return troupe_fail(
            trainer,
            "there is no metric '%s' to monitor: val_loss and val_accuracy need data.val, or "
            "loop.log in a troupe.Loop, and a callback that logs one must be listed before this one",
            monitor->name);

    if (!isfinite(value) && troupe_rank(trainer) == 0)
        fprintf(stderr, "warning: %s is %s at step %lld, which counts as no improvement%s\n", monitor->name,
                isnan(value) ? "NaN" : "not finite", (long long)troupe_step(trainer),
                monitor->record.step < 0 ? "; no epoch has been best yet" : "");

    if (monitor_is_better(monitor, value))
        monitor->record = (struct record){monitor->sign * value, troupe_step(trainer), 0};
    else
        monitor->record.epochs_since++;
    return TROUPE_OK;
}

#define MONITOR_HOOKS \
    TROUPE_HOOK(destroy, monitor_destroy), TROUPE_HOOK(on_save_checkpoint, monitor_save), \
        TROUPE_HOOK(on_load_checkpoint, monitor_load)
