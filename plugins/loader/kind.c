#include "plugins/loader/kind.h"

#include "base/memory.h"

#include <troupe/actor.h>
#include <troupe/callback.h>
#include <troupe/model.h>

#define FORM(hook, form) TROUPE_TEXT_(TROUPE_ARGS_##form),
#define RULE(hook) [TROUPE_ID_##hook] = {#hook, {TROUPE_FORMS_##hook(FORM, hook)}},

static const struct hook_rule common_hooks[] = {TROUPE_COMMON_HOOKS(RULE)};
static const struct hook_rule actor_hooks[] = {TROUPE_ACTOR_HOOKS(RULE)};
static const struct hook_rule callback_hooks[] = {TROUPE_CALLBACK_HOOKS(RULE)};
static const struct hook_rule model_hooks[] = {TROUPE_MODEL_HOOKS(RULE)};

const struct plugin_kind plugin_kind_common = {.hooks = common_hooks, .hook_count = COUNT_OF(common_hooks)};

const struct plugin_kind plugin_kind_callback = {
    .name = "callback",
    .hooks = callback_hooks,
    .hook_count = COUNT_OF(callback_hooks),
    .together = (const int[]){TROUPE_ID_join_step, TROUPE_ID_join_main, TROUPE_ID_join_post, -1},
    .payload = sizeof(troupe_outputs),
};

const struct plugin_kind plugin_kind_model = {
    .name = "model",
    .hooks = model_hooks,
    .hook_count = COUNT_OF(model_hooks),
    .needs_every_hook = true,
    .payload = sizeof(troupe_matrix),
};

const struct plugin_kind plugin_kind_actor = {
    .name = "actor",
    .hooks = actor_hooks,
    .hook_count = TROUPE_ID_method,
    .method = &actor_hooks[TROUPE_ID_method],
    .payload = sizeof(troupe_request),
};

const struct plugin_kind *const plugin_kinds[] = {&plugin_kind_callback, &plugin_kind_model,
                                                  &plugin_kind_actor, NULL};
