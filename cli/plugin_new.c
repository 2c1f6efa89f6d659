#include "cli/plugin_new.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "worker/data/format/header.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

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
enum status plugin_write_samples(const char *folder, struct error *err)
{
    struct text x = {0}, y = {0};
    header_write_npy("<f4", (size_t[]){PLUGIN_SAMPLES, PLUGIN_FEATURES}, 2, &x);
    header_write_npy("|u1", (size_t[]){PLUGIN_SAMPLES, 1}, 2, &y);
    for (uint64_t i = 0; i < PLUGIN_SAMPLES; i++) {
        float features[PLUGIN_FEATURES];
        uint8_t class = 0;
        for (size_t j = 0; j < PLUGIN_FEATURES; j++) {
            features[j] = (float)random_normal(0, i * PLUGIN_FEATURES + j);
            class = j < PLUGIN_CLASSES && features[j] > features[class] ? (uint8_t)j : class;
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

enum status plugin_create_project(const char *folder, struct error *err)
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
        status = plugin_write_samples(folder, err);
    if (status == STATUS_OK)
        printf("The callback is in %s/%s. To build it and train with it:\n\n    make -C %s run\n\n"
               "To try it through a kill, a resize and a resume:\n\n    make -C %s test\n",
               folder, source, folder, folder);
    free(source);
    free(program);
    free(include);
    return status;
}
