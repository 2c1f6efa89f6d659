#include "rpc/job/env.h"

#include "base/memory.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

bool env_is_named(const char *entry, const char *name, size_t length)
{
    return strcspn(entry, "=") == length && strncmp(entry, name, length) == 0;
}

bool env_is_name(const char *name, size_t length)
{
    return length > 0 && strspn(name, NAME_CHARACTERS) == length;
}

static const char *look_up(const struct strings *changes, const char *name, size_t length)
{
    for (size_t i = changes->count; i-- > 0;)
        if (env_is_named(changes->items[i], name, length))
            return changes->items[i][length] ? changes->items[i] + length + 1 : NULL;

    char *copy = string_format("%.*s", (int)length, name);
    const char *value = getenv(copy);
    free(copy);
    return value;
}

static enum status expand(const char *entry, const struct strings *changes, struct text *out,
                          struct error *err)
{
    const char *at = entry + strcspn(entry, "=");
    int own_length = (int)(at - entry);
    text_append(out, entry, (size_t)own_length);
    while (*at) {
        bool has_braces = strncmp(at, "${", 2) == 0, is_escaped = strncmp(at, "$${", 3) == 0;
        const char *name = at + 1 + has_braces;
        size_t length = *at == '$' ? strspn(name, NAME_CHARACTERS) : 0;
        bool is_own = env_is_named(entry, name, length);
        if (length == 0 || (has_braces ? name[length] != '}' : !is_own)) {
            text_append(out, at + is_escaped, 1 + is_escaped);
            at += is_escaped ? 3 : 1;
            continue;
        }

        const char *value = look_up(changes, name, length);
        if (!value && !is_own)
            return error_set(err, STATUS_INVALID, "env.%.*s: %.*s is not set there; for a plain ${ write $${",
                             own_length, entry, (int)length, name);
        text_printf(out, "%s", value ? value : "");
        at = name + length + has_braces;
    }
    return STATUS_OK;
}

enum status env_expand(char *const *entries, size_t count, struct strings *changes, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        struct text expanded = {0};
        status = expand(entries[i], changes, &expanded, err);
        strings_add(changes, expanded.data);
    }
    return status;
}

/* NULL if the job may set it. */
static const char *why_forbidden(const JobSpec *job, const char *entry, bool runs_here)
{
    static const char *const rank_variables[] = {"RANK",         "LOCAL_RANK",       "GROUP_RANK",
                                                 "WORLD_SIZE",   "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE",
                                                 "TROUPE_WORKER"};
    for (size_t i = 0; job->n_command > 0 && i < COUNT_OF(rank_variables); i++)
        if (env_is_named(entry, rank_variables[i], strlen(rank_variables[i])))
            return "is set by troupe for each rank";

    static const char gpus[] = "CUDA_VISIBLE_DEVICES";
    bool may_choose_gpus = job->resources->gpus == 0 && ((runs_here && job->n_command > 0) ||
                                                         strcmp(entry + strcspn(entry, "="), "=") == 0);
    return env_is_named(entry, gpus, strlen(gpus)) && !may_choose_gpus
               ? "is set by troupe, to the GPUs that the job is given; ask for them with resources.gpus"
               : NULL;
}

void env_check(const JobSpec *job, bool runs_here, struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < job->n_env + job->n_passed_env; i++) {
        bool is_passed = i >= job->n_env;
        const char *entry = is_passed ? job->passed_env[i - job->n_env] : job->env[i];
        const char *reason = why_forbidden(job, entry, runs_here);
        char *key = string_format("%s%.*s", is_passed ? "--env " : "env.", (int)strcspn(entry, "="), entry);
        if (reason && is_passed)
            diagnostics_add_at(diagnostics, 0, key, "%s", reason);
        else if (reason)
            diagnostics_add(diagnostics, key, "%s", reason);
        free(key);
    }
    for (size_t i = 0; i < job->n_secrets; i++) {
        const char *reason = why_forbidden(job, job->secrets[i], runs_here);
        if (reason)
            diagnostics_add(diagnostics, "secrets", "%s %s", job->secrets[i], reason);
    }
}

static void remove_named(char **entries, size_t *count, const char *name, size_t length)
{
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        if (env_is_named(entries[i], name, length))
            free(entries[i]);
        else
            entries[kept++] = entries[i];
    }
    *count = kept;
}

void env_pass_entry(JobSpec *job, char *entry)
{
    remove_named(job->env, &job->n_env, entry, strcspn(entry, "="));
    remove_named(job->passed_env, &job->n_passed_env, entry, strcspn(entry, "="));
    *MESSAGE_APPEND(job, passed_env) = entry;
}

void env_pass(JobSpec *job, const char *argument, struct diagnostics *diagnostics)
{
    size_t length = strcspn(argument, "=");
    const char *value = argument[length] ? argument + length + 1 : getenv(argument);
    if (!env_is_name(argument, length)) {
        diagnostics_add_at(diagnostics, 0, "--env",
                           "expected NAME or NAME=VALUE, with a name of letters, digits and _");
    } else if (!value) {
        diagnostics_add_at(diagnostics, 0, "--env", "%s is not set here; export it, or give NAME=VALUE",
                           format_quoted(argument).string);
    } else {
        env_pass_entry(job, string_format("%.*s=%s", (int)length, argument, value));
    }
}
