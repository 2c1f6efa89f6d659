/* `troupe plugin new` and `troupe plugin inspect`. */
#include "plugins/loader/plugin.h"

#include "base/crash_context.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "cli/command.h"
#include "worker/data/format/header.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEMPLATE_BYTES = 1 << 20, SAMPLES = 512, FEATURES = 4, CLASSES = 3 };

static enum status create_in(const char *folder, const char *name, struct text *contents, struct error *err)
{
    char *path = path_join(folder, name);
    enum status status = file_create(path, contents->data, contents->length, false, err);
    free(path);
    text_free(contents);
    return status;
}

/* `words` has each placeholder and then its value, and NULL last. */
static enum status copy_template(const char *template, const char *folder, const char *name,
                                 const char *const *words, struct error *err)
{
    char *relative = path_join("share/troupe/template", template), *path = path_installed(relative);
    struct text source = {0}, filled = {0};
    enum status status = file_read(path, MAX_TEMPLATE_BYTES, &source, err);
    for (const char *at = text_string(&source); *at;) {
        const char *const *word = words;
        while (*word && strncmp(at, *word, strlen(*word)) != 0)
            word += 2;
        text_append(&filled, *word ? word[1] : at, *word ? strlen(word[1]) : 1);
        at += *word ? strlen(*word) : 1;
    }

    if (status == STATUS_OK)
        status = create_in(folder, name, &filled, err);
    text_free(&filled);
    text_free(&source);
    free(path);
    free(relative);
    return status;
}

/* A sample's class is the largest of its first features. */
static enum status write_samples(const char *folder, struct error *err)
{
    struct text x = {0}, y = {0};
    header_write_npy("<f4", (size_t[]){SAMPLES, FEATURES}, 2, &x);
    header_write_npy("|u1", (size_t[]){SAMPLES, 1}, 2, &y);
    for (uint64_t i = 0; i < SAMPLES; i++) {
        float features[FEATURES];
        uint8_t class = 0;
        for (size_t j = 0; j < FEATURES; j++) {
            features[j] = (float)random_normal(0, i * FEATURES + j);
            class = j < CLASSES && features[j] > features[class] ? (uint8_t)j : class;
        }
        text_append(&x, features, sizeof features);
        text_append(&y, &class, 1);
    }

    enum status status = create_in(folder, "x.npy", &x, err);
    if (status == STATUS_OK)
        status = create_in(folder, "y.npy", &y, err);
    text_free(&y);
    return status;
}

static enum status create_project(const char *folder, struct error *err)
{
    const char *slash = strrchr(folder, '/'), *name = slash ? slash + 1 : folder;
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-");
    if (length == 0 || length > 48 || name[length] || *name == '-')
        return error_set(err, STATUS_INVALID,
                         "a plugin's name is up to 48 letters, digits, _ and -, and %s is not",
                         format_quoted(name).string);
    if (path_exists(folder))
        return error_set(err, STATUS_INVALID, "%s already exists", folder);

    char *include = path_installed("include"), *program = path_of_program(),
         *source = string_format("%s.c", name);
    const char *const words[] = {"@NAME@", name, "@INCLUDE@", include, "@TROUPE@", program, NULL};
    const char *const files[][2] = {{"plugin.c", source}, {"Makefile", "Makefile"}, {"job.yaml", "job.yaml"}};
    enum status status = folder_create(folder, err);
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(files); i++)
        status = copy_template(files[i][0], folder, files[i][1], words, err);
    if (status == STATUS_OK)
        status = write_samples(folder, err);
    if (status == STATUS_OK)
        printf("The callback is in %s/%s. To build it and train with it:\n\n    make -C %s run\n", folder,
               source, folder);
    free(source);
    free(program);
    free(include);
    return status;
}

static enum status inspect(const char *file, struct error *err)
{
    crash_context_report_crashes();
    struct plugin plugin;
    char *location = strchr(file, '.') || path_exists(file) ? path_absolute(file) : string_copy(file);
    enum status status = plugin_load(location, NULL, &plugin, err);
    free(location);
    if (status != STATUS_OK)
        return status;

    const troupe_plugin *entry = plugin.entry;
    printf("%s, ABI %d.%d (this troupe has %d.%d)\n", plugin.title.string, entry->abi_major, entry->abi_minor,
           TROUPE_ABI_MAJOR, TROUPE_ABI_MINOR);
    for (uint32_t i = 0; i < entry->hook_count; i++)
        printf("  %-26s %s\n", entry->hooks[i].name, entry->hooks[i].signature);
    return STATUS_OK;
}

static enum status run_plugin(const struct arguments *arguments, struct error *err)
{
    if (strcmp(arguments->operands[0], "new") == 0)
        return create_project(arguments->operands[1], err);
    if (strcmp(arguments->operands[0], "inspect") == 0)
        return inspect(arguments->operands[1], err);
    return error_set(err, STATUS_INVALID, "usage: troupe plugin %s", command_plugin.usage);
}

const struct command command_plugin = {
    .name = "plugin",
    .usage = "new NAME | inspect FILE",
    .summary = "starts a callback's project, or shows a plugin's hooks",
    .details =
        "`new` writes a folder with a callback, a Makefile and a small job that uses it.\n"
        "`inspect` loads a plugin, or a stock one by name, and prints its version, hooks and signatures.",
    .operand_count = 2,
    .run = run_plugin,
};
