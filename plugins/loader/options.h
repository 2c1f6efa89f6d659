/* Serves a plugin's options to its create hook, and finds those that are wrong or unknown. */
#pragma once

#include "base/error.h"
#include "base/text.h"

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
    void (*report)(void *context, const char *option, const char *why);
    void *context;

    /* Judges a name in the job's results. NULL takes any. */
    enum status (*check_file)(const char *name, struct error *err);
};

/* An option that the plugin has named, whether or not the job sets it. */
struct question {
    char *name;
    struct text answer; /* what the plugin was told, spelt one way only */
    bool blamed;
};

/* A zeroed one is empty. */
struct questions {
    struct question *items;
    size_t count;
};

typedef troupe_status(*plugin_create_hook) TROUPE_ARGS_CREATE;

/* `create` may be NULL, and then takes no options. Returns whether nothing was blamed. */
bool plugin_options_serve(const struct plugin_options *options, plugin_create_hook create, void **self,
                          struct questions *asked);

void questions_free(struct questions *questions);
