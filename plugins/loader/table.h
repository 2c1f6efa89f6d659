/* Checks what a plugin exports, and turns it into a table that is safe to call through. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "plugins/loader/kind.h"

enum { TABLE_MAX_HOOKS = 32 };

struct bound_hook {
    void (*function)(void); /* NULL where the plugin has none */
    int form;               /* an index in the rule's forms */
};

/* Both are indexed by TROUPE_ID_<hook>. */
struct hook_table {
    struct bound_hook common[2];
    struct bound_hook hooks[TABLE_MAX_HOOKS];
};

/* An error says what was expected and what was found. */
enum status hook_table_bind(const troupe_plugin *entry, const struct plugin_kind *kind,
                            struct hook_table *out, struct error *err);

/* NULL unless it is a method. */
const char *hook_method_name(const troupe_hook *hook);
