/* Text to JobSpec: first unknown keys, then each value on its own. Combinations are for resolve.c. */
#include "base/file.h"
#include "base/memory.h"
#include "base/spelling.h"
#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/job/keys.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

/* What follows "<section>." in the key's name; NULL if it lies elsewhere. */
static const char *within(const struct key *key, const char *section)
{
    size_t length = strlen(section);
    if (length == 0)
        return key->name;
    return strncmp(key->name, section, length) == 0 && key->name[length] == '.' ? key->name + length + 1
                                                                                : NULL;
}

static bool is_section(const char *name)
{
    for (size_t i = 0; i < job_key_count; i++)
        if (within(&job_keys[i], name))
            return true;
    return false;
}

static bool is_key(const char *name)
{
    for (size_t i = 0; i < job_key_count; i++)
        if (strcmp(job_keys[i].name, name) == 0)
            return true;
    return false;
}

/* Offers the words that can stand directly in `section`, each once. */
static void offer_members(const char *section, struct spelling *spelling)
{
    const char *last = "";
    for (size_t i = 0; i < job_key_count; i++) {
        const char *rest = within(&job_keys[i], section);
        size_t length = rest ? strcspn(rest, ".") : 0;
        if (!rest || strncmp(rest, last, length + 1) == 0)
            continue;

        char *word = string_format("%.*s", (int)length, rest);
        spelling_offer(spelling, word);
        free(word);
        last = rest;
    }
}

/* A key of this name that lives in another section, or that was written with its dots. */
static const struct key *find_misplaced(const char *name)
{
    for (size_t i = 0; i < job_key_count; i++) {
        const char *dot = strrchr(job_keys[i].name, '.');
        if (dot && (strcmp(dot + 1, name) == 0 || strcmp(job_keys[i].name, name) == 0))
            return &job_keys[i];
    }
    return NULL;
}

static void report_unknown(const char *section, const struct node *node, const char *key,
                           struct diagnostics *diagnostics)
{
    const struct key *misplaced = find_misplaced(node->name);
    struct spelling spelling = {.typed = node->name};
    offer_members(section, &spelling);

    struct error err = {"unknown key"};
    if (misplaced && !spelling.nearest[0])
        error_format(&err, "unknown key; did you mean '%s'?", misplaced->name);
    if (misplaced && strchr(node->name, '.'))
        error_format(&err, "unknown key; in a file, write '%s' as nested keys", misplaced->name);
    spelling_advise(&spelling, "allowed", &err);
    diagnostics_add_at(diagnostics, node->line, key, "%s", err.message);
}

static void check_section(const char *section, const struct node *node, struct diagnostics *diagnostics)
{
    if (node->kind != NODE_MAP && node->kind != NODE_NULL) {
        struct spelling spelling = {.typed = ""};
        struct error err;
        offer_members(section, &spelling);
        error_format(&err, "expected a map of keys, found %s", node_describe(node));
        spelling_advise(&spelling, "allowed", &err);
        diagnostics_add_at(diagnostics, node->line, section, "%s", err.message);
        return;
    }

    for (size_t i = 0; i < node->count; i++) {
        const struct node *child = node->children[i];
        char *key = string_format("%s%s%s", section, *section ? "." : "", *child->name ? child->name : "''");
        if (strchr(child->name, '.') || (!is_key(key) && !is_section(key)))
            report_unknown(section, child, key, diagnostics);
        else if (is_section(key))
            check_section(key, child, diagnostics);
        free(key);
    }
}

void keys_check_names(struct diagnostics *diagnostics)
{
    check_section("", diagnostics->document, diagnostics);
}

void key_read(const struct key_reader *reader, const struct key *key, const struct node *node)
{
    struct field field = key_field(key, &reader->job->base);
    if (node) {
        key->type->read(reader, key, node, field);
    } else if (key->fallback) {
        struct node *fallback = document_parse(key->fallback, strlen(key->fallback), reader->diagnostics);
        key->type->read(reader, key, fallback, field);
        node_destroy(fallback);
    }
}

static void read_key(const struct key_reader *reader, const struct key *key)
{
    struct diagnostics *diagnostics = reader->diagnostics;
    const struct node *node = node_find(diagnostics->document, key->name);
    bool is_command = node_find(diagnostics->document, "command") != NULL;
    bool is_replaced = is_command && key_is_replaced_by_command(key);
    if (node && is_replaced)
        diagnostics_add(diagnostics, key->name, "is for a model, and this job runs a command");
    else if (!node && key->required && !is_command && !diagnostics_cover(diagnostics, key->name))
        diagnostics_add(diagnostics, key->name, "is required: %s", key->type->describe(key).string);

    key_read(reader, key, is_replaced ? NULL : node);
    if (node && is_command)
        *APPEND(reader->job->given, reader->job->n_given) = string_copy(key->name);
}

static void set_command(struct node *document, char *const *command)
{
    struct node *list = node_create(NODE_LIST, LINE_COMMAND);
    for (; *command; command++) {
        struct node *word = node_create(NODE_SCALAR, LINE_COMMAND);
        word->text = string_copy(*command);
        node_adopt(list, NULL, word);
    }
    node_adopt(document, "command", list);
}

static JobSource *describe_source(const struct job_text *text)
{
    const char *home = text->home ? text->home : getenv("HOME");
    JobSource *source = message_create(&job_source__descriptor);
    source->path = path_absolute(text->path);
    source->home = string_copy(home ? home : "");
    source->text = (ProtobufCBinaryData){text->size, memory_new(text->size + 1, 1)};
    memcpy(source->text.data, text->bytes, text->size);
    for (size_t i = 0; i < text->setting_count; i++)
        *APPEND(source->settings, source->n_settings) = string_copy(text->settings[i]);
    for (char *const *word = text->command; word && *word; word++)
        *APPEND(source->command, source->n_command) = string_copy(*word);
    return source;
}

JobSpec *job_parse(const struct job_text *text, struct diagnostics *diagnostics)
{
    diagnostics->file = text->path;
    diagnostics->document = document_parse(text->bytes, text->size, diagnostics);
    if (!diagnostics->document)
        return NULL;

    if (text->command)
        set_command(diagnostics->document, text->command);
    for (size_t i = 0; i < text->setting_count; i++)
        document_set(diagnostics->document, text->settings[i], diagnostics);
    keys_check_names(diagnostics);
    if (diagnostics_cover(diagnostics, "*")) /* which only an error in the whole document does */
        return NULL;

    JobSpec *job = message_create(&job_spec__descriptor);
    job->source = describe_source(text);
    job->folder = path_folder(job->source->path);
    for (size_t i = 0; i < job_key_count; i++)
        read_key(&(struct key_reader){diagnostics, job}, &job_keys[i]);
    if (!*job->name)
        job->name = text->command ? name_of_command(text->command) : name_of_file(text->path);
    job_resolve(job, diagnostics);
    return job;
}

JobSpec *job_read(struct job_text text, struct diagnostics *diagnostics)
{
    struct error err;
    struct text bytes = {0};
    JobSpec *job = NULL;
    if (text.command)
        text_printf(&bytes, "{}");
    bool is_piped = !text.command && strcmp(text.path, "-") == 0;
    if (text.command ||
        file_read(is_piped ? "/dev/stdin" : text.path, DOCUMENT_MAX_BYTES, &bytes, &err) == STATUS_OK) {
        text.bytes = text_string(&bytes);
        text.size = bytes.length;
        job = job_parse(&text, diagnostics);
    } else {
        diagnostics_add_at(diagnostics, 0, "", "%s", err.message);
    }
    text_free(&bytes);
    return job;
}
