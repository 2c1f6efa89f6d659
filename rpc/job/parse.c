/* Text to JobSpec: first unknown keys, then each value on its own, then combinations. */
#include "base/file.h"
#include "base/memory.h"
#include "base/spelling.h"
#include "rpc/job/document.h"
#include "rpc/job/job.h"
#include "rpc/job/keys.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

static const double adamw_weight_decay = 0.01;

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
        const char *rest = job_keys[i].awaits ? NULL : within(&job_keys[i], section);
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

static void blame_unknown(const char *section, const struct node *node, const char *key,
                          struct faults *faults)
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
    faults_add_at(faults, node->line, key, "%s", err.message);
}

static void check_section(const char *section, const struct node *node, struct faults *faults)
{
    if (node->kind != NODE_MAP && node->kind != NODE_NULL) {
        struct spelling spelling = {.typed = ""};
        struct error err;
        offer_members(section, &spelling);
        error_format(&err, "expected a map of keys, found %s", node_describe(node));
        spelling_advise(&spelling, "allowed", &err);
        faults_add_at(faults, node->line, section, "%s", err.message);
        return;
    }

    for (size_t i = 0; i < node->count; i++) {
        const struct node *child = node->children[i];
        char *key = string_format("%s%s%s", section, *section ? "." : "", *child->name ? child->name : "''");
        if (strchr(child->name, '.') || (!is_key(key) && !is_section(key)))
            blame_unknown(section, child, key, faults);
        else if (is_section(key))
            check_section(key, child, faults);
        free(key);
    }
}

static void read_key(const struct reading *reading, const struct key *key, JobSpec *job)
{
    const struct node *node = node_find(reading->faults->document, key->name);
    struct field field = key->awaits ? (struct field){0} : key_field(key, &job->base);
    if (node) {
        key->type->read(reading, key, node, field);
    } else if (key->fallback) {
        struct node *fallback = document_parse(key->fallback, strlen(key->fallback), reading->faults);
        key->type->read(reading, key, fallback, field);
        node_destroy(fallback);
    } else if (key->required && !faults_touch(reading->faults, key->name)) {
        faults_add(reading->faults, key->name, "is required: %s", key->type->describe(key).string);
    }
}

static void resolve_optimizer(OptimizerSpec *optimizer, struct faults *faults)
{
    if (faults_touch(faults, "optimizer.name"))
        return;

    for (size_t i = 0; i < job_key_count; i++) {
        const struct key *key = &job_keys[i];
        if (!key_applies(key, optimizer->name) && node_find(faults->document, key->name) &&
            !faults_touch(faults, key->name))
            faults_add(faults, key->name, "is not a setting of %s", optimizer->name);
    }

    if (optimizer->nesterov && optimizer->momentum == 0 && !faults_touch(faults, "optimizer.momentum") &&
        !faults_touch(faults, "optimizer.nesterov"))
        faults_add(faults, "optimizer.nesterov", "needs optimizer.momentum above 0");
    if (strcmp(optimizer->name, "adamw") == 0 && !node_find(faults->document, "optimizer.weight_decay"))
        optimizer->weight_decay = adamw_weight_decay;
}

static void resolve_device(JobSpec *job, struct faults *faults)
{
    if (faults_touch(faults, "device") || faults_touch(faults, "resources.gpus"))
        return;

    bool refuses_gpus = job->resources->gpus == 0 && node_find(faults->document, "resources.gpus");
    bool wants_nccl = strcmp(job->backend, "nccl") == 0, is_auto = strcmp(job->device, "auto") == 0;
    if (refuses_gpus && strcmp(job->device, "cuda") == 0)
        faults_add(faults, "resources.gpus", "must be 1 with device: cuda");
    else if (wants_nccl && (refuses_gpus || strcmp(job->device, "cpu") == 0))
        faults_add(faults, "backend", "nccl needs device: cuda (available on the CPU: auto, shm, gloo)");
    else if (is_auto ? wants_nccl || job->resources->gpus > 0 : strcmp(job->device, "cuda") == 0)
        job_use_gpus(job);
}

void job_use_gpus(JobSpec *job)
{
    free(job->device);
    job->device = string_copy("cuda");
    job->resources->gpus = 1;
}

/* The file's name without its ending, in characters that any format can hold. */
static char *name_from_path(const char *path)
{
    const char *slash = strrchr(path, '/'), *base = slash ? slash + 1 : path;
    size_t length = strspn(base, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-");
    return length > 0 ? string_format("%.*s", length < 64 ? (int)length : 64, base) : string_copy("job");
}

static void resolve(JobSpec *job, const char *path, struct faults *faults)
{
    if (!*job->name)
        job->name = name_from_path(path);

    resolve_device(job, faults);
    resolve_optimizer(job->optimizer, faults);

    if (!job->trainer->max_epochs && !job->trainer->max_steps &&
        !faults_touch(faults, "trainer.max_epochs") && !faults_touch(faults, "trainer.max_steps"))
        faults_add(faults, "trainer.max_epochs", "is required, unless trainer.max_steps is set");
}

JobSpec *job_parse(const struct job_text *text, struct faults *faults)
{
    faults->file = text->path;
    faults->document = document_parse(text->bytes, text->size, faults);
    if (!faults->document)
        return NULL;

    for (size_t i = 0; i < text->setting_count; i++)
        document_set(faults->document, text->settings[i], faults);
    check_section("", faults->document, faults);
    if (faults_touch(faults, "*")) /* which only a fault of the whole document does */
        return NULL;

    char *absolute = path_absolute(text->path), *folder = path_folder(absolute);
    JobSpec *job = message_create(&job_spec__descriptor);
    for (size_t i = 0; i < job_key_count; i++)
        read_key(&(struct reading){faults, folder}, &job_keys[i], job);
    resolve(job, text->path, faults);

    free(folder);
    free(absolute);
    return job;
}
