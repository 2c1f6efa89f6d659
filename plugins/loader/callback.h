/* Calls one hook of a callback, for whichever loop has loaded it. */
#pragma once

#include "plugins/loader/plugin.h"

#include <troupe/callback.h>

/* What some hooks take beside the trainer. All of it is borrowed. */
struct hook_arguments {
    const char *message;    /* on_exception */
    troupe_outputs outputs; /* on_train_epoch_end */

    /* on_load_checkpoint */
    const void *state;
    size_t state_size;

    /* on_log */
    const char **names;
    double *values;
    size_t count;
};

/* `hook` is a TROUPE_ID_, and one that the plugin lacks succeeds. `result` is where `trainer` notes failures.
 * An error names the plugin and the hook. */
enum status callback_call(const struct plugin *plugin, int hook, troupe_trainer *trainer,
                          const struct hook_arguments *arguments, struct call_result *result,
                          struct error *err);

/* Whether troupe_lerp has something to do. Wrong arguments fail the call. */
bool callback_can_lerp(const float *to, troupe_slice from, float weight, struct call_result *result);
