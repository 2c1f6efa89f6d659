/* JobSpec to text, and the table of keys as a reference. */
#include "rpc/job/job.h"
#include "rpc/job/keys.h"

#include <string.h>

/* Opens the sections of `name` that `previous` was not in. Keys of one section are adjacent. */
static void write_entry(const char *previous, const char *name, const char *value, struct text *out)
{
    int indent = 0;
    const char *part = name;
    for (const char *dot; (dot = strchr(part, '.')); part = dot + 1, indent += 2)
        if (strncmp(previous, name, (size_t)(dot + 1 - name)) != 0)
            text_printf(out, "%*s%.*s:\n", indent, "", (int)(dot - part), part);
    text_printf(out, "%*s%s: %s\n", indent, "", part, value);
}

/* A command has only the training keys that it was given, and those that its program acts on. */
static bool is_used(const JobSpec *job, const struct key *key)
{
    if (job->n_command > 0 && key_is_for_models(key))
        return job_was_given(job, key->name) ||
               strings_have(&(struct strings){job->accepted, job->n_accepted}, key->name);
    return key_applies(key, job->optimizer->name);
}

void job_write(const JobSpec *job, struct text *out)
{
    const char *previous = "";
    for (size_t i = 0; i < job_key_count; i++) {
        const struct key *key = &job_keys[i];
        if (!is_used(job, key))
            continue;

        struct text value = {0};
        key->type->write(key, key_field(key, (ProtobufCMessage *)job), &value); /* no section is missing */
        if (value.length > 0) {
            write_entry(previous, key->name, value.data, out);
            previous = key->name;
        }
        text_free(&value);
    }
}

static void append_meaning(const struct key *key, struct text *out)
{
    text_printf(out, "%s", key->help);
    for (const char *const *name = key->optimizers; name && *name; name++)
        text_printf(out, "%s%s%s", name == key->optimizers ? " (" : ", ", *name, name[1] ? "" : ")");
}

void job_describe_keys(bool markdown, struct text *out)
{
    if (markdown)
        text_printf(out, "| Key | Values | Default | Meaning |\n|---|---|---|---|\n");

    for (size_t i = 0; i < job_key_count; i++) {
        const struct key *key = &job_keys[i];

        struct short_string values = key->type->describe(key);
        const char *fallback = key->fallback ? key->fallback : key->required ? "required" : "";
        if (markdown)
            text_printf(out, "| `%s` | %s | %s | ", key->name, values.string, fallback);
        else
            text_printf(out, "%-25s %s%s%s%s\n%26s", key->name, values.string, *fallback ? "; " : "",
                        key->fallback ? "default " : "", fallback, "");
        append_meaning(key, out);
        text_printf(out, "%s\n", markdown ? " |" : "");
    }
}
