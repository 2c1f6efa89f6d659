/* Opens the plugins that a job names, and reports what is wrong with one under its key. */
#pragma once

#include "plugins/loader/plugin.h"
#include "rpc/job/diagnostics.h"
#include "rpc/proto/job.pb-c.h"

/* Loads and creates one, unless `key` is already reported. Returns whether there was no error. Either way,
 * the caller calls plugin_destroy on *out, which begins zeroed. `spec` must outlive it. */
bool job_plugin_open(const PluginSpec *spec, const struct plugin_kind *kind, const char *key,
                     struct diagnostics *diagnostics, struct plugin *out);

/* The same for each of the job's callbacks. `out` has room for them. */
void job_plugin_open_callbacks(const JobSpec *job, struct diagnostics *diagnostics, struct plugin *out);

/* How many of the callbacks before it have its name. A job that resumes matches its callbacks by both. */
size_t job_plugin_occurrence(const struct plugin *callbacks, size_t index);

/* What a checkpoint calls one of that callback's tensor states. The caller frees it. */
char *job_plugin_state_name(const struct plugin *callbacks, size_t index, size_t state);
