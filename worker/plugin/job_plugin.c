#include "worker/plugin/job_plugin.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"

#include <stdlib.h>
#include <string.h>

struct reporter {
    struct diagnostics *diagnostics;
    const char *key;
};

static void report_part(void *context, const char *part, const char *why)
{
    const struct reporter *reporter = context;
    char *key = part ? string_format("%s.%s", reporter->key, part) : string_copy(reporter->key);
    diagnostics_add(reporter->diagnostics, key, "%s", why);
    free(key);
}

bool job_plugin_open(const PluginSpec *spec, const struct plugin_kind *kind, const char *key,
                     struct diagnostics *diagnostics, struct plugin *out)
{
    if (diagnostics_cover(diagnostics, key))
        return false;

    struct reporter reporter = {diagnostics, key};
    struct error err;
    if (plugin_load(spec->plugin, kind, out, &err) != STATUS_OK) {
        report_part(&reporter, "plugin", err.message);
        return false;
    }

    struct plugin_option *items = memory_new(spec->n_options, sizeof *items);
    for (size_t i = 0; i < spec->n_options; i++) {
        const OptionSpec *option = spec->options[i];
        items[i] = (struct plugin_option){option->name, option->values, option->n_values, option->is_list};
    }
    bool good = plugin_create(
        out, &(struct plugin_options){items, spec->n_options, report_part, &reporter, output_check_name});
    free(items);
    return good;
}

void job_plugin_open_callbacks(const JobSpec *job, struct diagnostics *diagnostics, struct plugin *out)
{
    for (size_t i = 0; i < job->n_callbacks; i++) {
        char *key = string_format("callbacks.%zu", i);
        job_plugin_open(job->callbacks[i], &plugin_kind_callback, key, diagnostics, &out[i]);
        free(key);
    }
}

size_t job_plugin_occurrence(const struct plugin *callbacks, size_t index)
{
    size_t earlier = 0;
    for (size_t i = 0; i < index; i++)
        earlier += callbacks[i].entry && strcmp(callbacks[i].entry->name, callbacks[index].entry->name) == 0;
    return earlier;
}

char *job_plugin_state_name(const struct plugin *callbacks, size_t index, size_t state)
{
    return string_format("callback/%s#%zu/%s", callbacks[index].entry->name,
                         job_plugin_occurrence(callbacks, index),
                         callbacks[index].options.states[state].name);
}
