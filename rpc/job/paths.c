/* The files that a job names. */
#include "base/memory.h"
#include "base/string_list.h"
#include "rpc/job/job.h"

#include <stdlib.h>
#include <string.h>

struct visitor {
    void (*visit)(void *context, const char *key, char **path);
    void *context;
};

/* What has no slash is a stock plugin, or is not set. */
static void show(const struct visitor *visitor, const char *section, const char *name, char **path)
{
    char *key = string_format("%s.%s", section, name);
    if (strchr(*path, '/'))
        visitor->visit(visitor->context, key, path);
    free(key);
}

static void show_sources(const struct visitor *visitor, const char *section, SourceSpec **sources,
                         size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char *key = job_source_key(section, i, count);
        show(visitor, key, "x", &sources[i]->x);
        show(visitor, key, "y", &sources[i]->y);
        show(visitor, key, "csv", &sources[i]->csv);
        show(visitor, key, "text", &sources[i]->text);
        show(visitor, key, "tokens", &sources[i]->tokens);
        free(key);
    }
}

void job_visit_paths(JobSpec *job, void (*visit)(void *context, const char *key, char **path), void *context)
{
    const struct visitor visitor = {visit, context};
    if (job->model) {
        show(&visitor, "model", "plugin", &job->model->plugin);
        show(&visitor, "model", "weights", &job->model->weights);
    }
    if (job->python)
        show(&visitor, "python", "bundle", &job->python->bundle);
    if (job->data) {
        show_sources(&visitor, "data.train", job->data->train, job->data->n_train);
        show_sources(&visitor, "data.val", job->data->val, job->data->n_val);
    }
    for (size_t i = 0; i < job->n_callbacks; i++) {
        char *key = string_format("callbacks.%zu", i);
        show(&visitor, key, "plugin", &job->callbacks[i]->plugin);
        free(key);
    }
}

bool job_uploads(const JobSpec *job, const char *path)
{
    return strings_have(&(struct strings){job->relative, job->n_relative}, path);
}
