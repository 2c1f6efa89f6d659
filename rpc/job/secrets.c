#include "rpc/job/secrets.h"

#include "base/memory.h"
#include "rpc/job/env.h"
#include "rpc/proto/message.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { SHORTEST = 6 }; /* bytes; anything shorter would be found all over a log */

/* One line of a value. */
struct pattern {
    const char *secret, *bytes;
    size_t size;
    size_t next; /* where it is next found in the text; that text's size if it is not */
};

struct patterns {
    struct pattern *items;
    size_t count;
};

static struct patterns list_patterns(struct strings secrets)
{
    struct patterns patterns = {0};
    for (size_t i = 0; i < secrets.count; i++) {
        for (const char *line = secrets.items[i] + strcspn(secrets.items[i], "="); *line;) {
            for (line++; isspace((unsigned char)*line);)
                line++;
            size_t length = strcspn(line, "\r\n"), size = length;
            while (size > 0 && isspace((unsigned char)line[size - 1]))
                size--;
            if (size >= SHORTEST)
                *APPEND(patterns.items, patterns.count) =
                    (struct pattern){secrets.items[i], line, .size = size};
            line += length;
        }
    }
    return patterns;
}

/* The first place from `from` on where the pattern lies, or would if the text went on. */
static size_t find(const struct pattern *pattern, const char *bytes, size_t size, size_t from, bool is_last)
{
    const char *found = memmem(bytes + from, size - from, pattern->bytes, pattern->size);
    if (found || is_last)
        return found ? (size_t)(found - bytes) : size;

    size_t at = size - from < pattern->size ? from : size - pattern->size + 1;
    while (at < size && memcmp(bytes + at, pattern->bytes, size - at) != 0)
        at++;
    return at;
}

static void write_mask(const struct pattern *pattern, struct text *out)
{
    text_printf(out, "[secret %.*s]", (int)strcspn(pattern->secret, "="), pattern->secret);
}

size_t secrets_mask(struct strings secrets, const char *bytes, size_t size, bool is_last, struct text *out)
{
    struct patterns patterns = list_patterns(secrets);
    size_t done = 0;
    for (bool is_over = size == 0; !is_over;) {
        const struct pattern *first = NULL;
        for (size_t i = 0; i < patterns.count; i++) {
            struct pattern *pattern = &patterns.items[i];
            if (pattern->next <= done)
                pattern->next = find(pattern, bytes, size, done, is_last);
            if (!first || pattern->next < first->next ||
                (pattern->next == first->next && pattern->size > first->size))
                first = pattern;
        }

        size_t at = first ? first->next : size;
        text_append(out, bytes + done, at - done);
        is_over = !first || at + first->size > size;
        if (!is_over)
            write_mask(first, out);
        done = is_over ? at : at + first->size;
    }
    free(patterns.items);
    return done;
}

static size_t common_length(const struct pattern *pattern, const char *string)
{
    size_t length = 0;
    while (length < pattern->size && string[length] == pattern->bytes[length])
        length++;
    return length;
}

char *secrets_mask_string(struct strings secrets, const char *string)
{
    if (secrets.count == 0) /* as for most jobs */
        return string_copy(string);

    struct patterns patterns = list_patterns(secrets);
    struct text masked = {0};
    for (size_t longest; *string; string += longest) {
        const struct pattern *found = NULL;
        longest = 1;
        for (size_t i = 0; i < patterns.count; i++) {
            size_t length = common_length(&patterns.items[i], string);
            if (length >= SHORTEST && length > longest) {
                found = &patterns.items[i];
                longest = length;
            }
        }
        found ? write_mask(found, &masked) : text_append(&masked, string, 1);
    }
    free(patterns.items);
    return text_release(&masked);
}

static bool is_in(char *secret, const char *bytes, size_t size)
{
    struct patterns patterns = list_patterns((struct strings){&secret, 1});
    bool is_found = false;
    for (size_t i = 0; size > 0 && i < patterns.count; i++)
        is_found |= find(&patterns.items[i], bytes, size, 0, true) < size;
    free(patterns.items);
    return is_found;
}

/* What a job was read from is stored, and its command is listed. */
static bool is_in_source(char *secret, const JobSource *source)
{
    bool is_found = is_in(secret, (const char *)source->text.data, source->text.len);
    for (size_t i = 0; i < source->n_settings; i++)
        is_found |= is_in(secret, source->settings[i], strlen(source->settings[i]));
    for (size_t i = 0; i < source->n_command; i++)
        is_found |= is_in(secret, source->command[i], strlen(source->command[i]));
    return is_found;
}

static void take_secret(JobSpec *job, const char *name, struct diagnostics *diagnostics)
{
    const char *value = getenv(name);
    if (!value) {
        diagnostics_add(diagnostics, "secrets", "%s is not set here; export it first", name);
        return;
    }

    char *secret = *MESSAGE_APPEND(job, secret_env) = string_format("%s=%s", name, value);
    if (!is_in(secret, value, strlen(value)))
        diagnostics_add(
            diagnostics, "secrets",
            "%s has no line of %d bytes, and anything shorter cannot be masked; pass it with --env", name,
            SHORTEST);
    else if (is_in_source(secret, job->source))
        diagnostics_add(
            diagnostics, "secrets",
            "the value of %s is also in the command or the job's keys, which are stored and shown; "
            "have the program read the variable",
            name);
}

void secrets_add(JobSpec *job, const char *name)
{
    if (!strings_have(&(struct strings){job->secrets, job->n_secrets}, name))
        *MESSAGE_APPEND(job, secrets) = string_copy(name);
}

void secrets_take(JobSpec *job, struct diagnostics *diagnostics)
{
    for (size_t i = 0; i < job->n_secrets; i++) {
        if (env_is_name(job->secrets[i], strlen(job->secrets[i])))
            take_secret(job, job->secrets[i], diagnostics);
        else /* it may be a value, so it is not quoted */
            diagnostics_add(diagnostics, "secrets", "expected only the names of variables, as in [HF_TOKEN]");
    }
}
