/* Passes a plugin's options to its create hook, and finds those that are wrong or unknown. */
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

    /* Called for each error. `option` is NULL when the error is not about a single option. */
    void (*report)(void *context, const char *option, const char *why);
    void *context;

    /* Checks the name of a file in the job's results. NULL accepts any. */
    enum status (*check_file)(const char *name, struct error *err);
};

/* An option that the plugin has named, whether or not the job sets it. */
struct requested_option {
    char *name;
    struct text value; /* the value that the plugin got, in canonical form */
    bool has_error;
};

enum { PLUGIN_MAX_TENSOR_STATES = 16 };

struct declared_state {
    char *name;
    bool starts_as_weights;
};

/* What create has asked for. A zeroed one is empty. */
struct requested_options {
    struct requested_option *items;
    size_t count;
    struct declared_state *states; /* by troupe_tensor_state */
    size_t state_count;
};

typedef troupe_status(*plugin_create_hook) TROUPE_ARGS_CREATE;

/* `create` may be NULL, and then takes no options. Returns whether there was no error. */
bool plugin_options_apply(const struct plugin_options *options, plugin_create_hook create, void **self,
                          struct requested_options *asked);

void requested_options_free(struct requested_options *requested_options);
