#include "plugins/loader/callback.h"

#include <math.h>

/* The only place where a hook's function is cast back to the type that the loader found it to have. */
static troupe_status invoke(const struct plugin *plugin, int hook, troupe_trainer *trainer,
                            const struct hook_arguments *arguments)
{
#define AS(form) ((troupe_status(*) TROUPE_ARGS_##form)plugin->table.hooks[hook].function)
    if (hook == TROUPE_ID_on_exception)
        return AS(MESSAGE)(plugin->self, trainer, arguments->message);
    if (hook == TROUPE_ID_on_log)
        return AS(FIGURES)(plugin->self, trainer, arguments->names, arguments->values, arguments->count);
    if (hook == TROUPE_ID_join_post)
        return AS(JOINER)(plugin->self, trainer, troupe_samples(trainer) > 0);
    if (hook == TROUPE_ID_on_load_checkpoint)
        return AS(STATE)(plugin->self, trainer, arguments->state ? arguments->state : "",
                         arguments->state_size);
    if (hook == TROUPE_ID_on_train_epoch_end && plugin->table.hooks[hook].form == 1)
        return AS(OUTPUTS)(plugin->self, trainer, &arguments->outputs);
    return AS(TRAINER)(plugin->self, trainer);
#undef AS
}

enum status callback_call(const struct plugin *plugin, int hook, troupe_trainer *trainer,
                          const struct hook_arguments *arguments, struct call_result *result,
                          struct error *err)
{
    if (!plugin->table.hooks[hook].function)
        return STATUS_OK;

    plugin_enter(plugin, hook);
    return plugin_leave(plugin, hook, result, invoke(plugin, hook, trainer, arguments), err);
}

bool callback_can_lerp(const float *to, troupe_slice from, float weight, struct call_result *result)
{
    bool is_floats =
        from.type == TROUPE_FLOAT32 || from.type == TROUPE_BFLOAT16 || from.type == TROUPE_FLOAT16;
    if (from.count > 0 && !(to && from.data && is_floats && isfinite(weight)))
        call_result_fail(result, "troupe_lerp needs memory to write, a slice of floats and a finite weight");
    return from.count > 0 && !result->failed;
}
