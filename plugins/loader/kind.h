/* The kinds of plugin, with the hooks and signatures that this build accepts for each. The lists are
 * made from the public headers' own macros. */
#pragma once

#include <troupe/plugin.h>

enum { HOOK_MAX_FORMS = 2 };

struct hook_rule {
    const char *name;
    const char *forms[HOOK_MAX_FORMS + 1]; /* NULL last */
};

struct plugin_kind {
    const char *name;
    const struct hook_rule *hooks; /* indexed by TROUPE_ID_<hook> */
    size_t hook_count;
    const struct hook_rule *method; /* if it may also have any number named "method NAME" */
    const int *together;            /* hooks of which a plugin has all or none; -1 last */
    bool needs_every_hook;
    size_t payload; /* the size of the struct that its hooks are passed */
};

extern const struct plugin_kind plugin_kind_callback, plugin_kind_model, plugin_kind_actor;

/* NULL last. */
extern const struct plugin_kind *const plugin_kinds[];

/* The hooks that every kind has. Only `hooks` and `hook_count` are set. */
extern const struct plugin_kind plugin_kind_common;
