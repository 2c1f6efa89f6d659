/* Serves a plugin's options to its create hook, and finds those that are wrong or unknown. */
#pragma once

#include <troupe/plugin.h>

struct plugin_option {
    const char *name;
    char *const *values; /* unless `is_list`: one, or none to ask for the default */
    size_t count;
    bool is_list;
};

struct plugin_options {
    const struct plugin_option *items; /* their strings must outlive the plugin */
    size_t count;

    /* Told of each fault. `option` is NULL when the fault is no single option's. */
    void (*blame)(void *context, const char *option, const char *why);
    void *context;
};

typedef troupe_status(*plugin_create_hook) TROUPE_ARGS_CREATE;

/* `create` may be NULL, and then takes no options. Returns whether nothing was blamed. */
bool plugin_options_serve(const struct plugin_options *options, plugin_create_hook create, void **self);
