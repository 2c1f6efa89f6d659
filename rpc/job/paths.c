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

/* What has no slash is a plugin's bare name, or is not set. */
static void visit_path(const struct visitor *visitor, const char *section, const char *name, char **path)
{
    char *key = string_format("%s.%s", section, name);
    if (strchr(*path, '/'))
        visitor->visit(visitor->context, key, path);
    free(key);
}

static void visit_sources(const struct visitor *visitor, const char *section, SourceSpec **sources,
                          size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char *key = job_source_key(section, i, count);
        visit_path(visitor, key, "x", &sources[i]->x);
        visit_path(visitor, key, "y", &sources[i]->y);
        visit_path(visitor, key, "csv", &sources[i]->csv);
        visit_path(visitor, key, "text", &sources[i]->text);
        visit_path(visitor, key, "tokens", &sources[i]->tokens);
        free(key);
    }
}

void job_visit_paths(JobSpec *job, void (*visit)(void *context, const char *key, char **path), void *context)
{
    const struct visitor visitor = {visit, context};
    if (job->model) {
        visit_path(&visitor, "model", "plugin", &job->model->plugin);
        visit_path(&visitor, "model", "weights", &job->model->weights);
    }
    if (job->data) {
        visit_sources(&visitor, "data.train", job->data->train, job->data->n_train);
        visit_sources(&visitor, "data.val", job->data->val, job->data->n_val);
    }
    for (size_t i = 0; i < job->n_callbacks; i++) {
        char *key = string_format("callbacks.%zu", i);
        visit_path(&visitor, key, "plugin", &job->callbacks[i]->plugin);
        free(key);
    }
}

bool job_uploads(const JobSpec *job, const char *path)
{
    return strings_have(&(struct strings){job->relative, job->n_relative}, path);
}
