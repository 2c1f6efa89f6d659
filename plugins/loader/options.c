#include "plugins/loader/options.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "base/spelling.h"
#include "plugins/loader/verdict.h"

#include <stdlib.h>
#include <string.h>

/* An option that the plugin has named, whether or not the job sets it. */
struct question {
    char *name;
    bool blamed;
};

struct serving {
    troupe_options handle;
    const struct plugin_options *options;
    struct question *questions;
    size_t question_count;
    struct verdict verdict;
    bool any_blamed;
};

static struct serving *serving_of(troupe_options *handle)
{
    return CONTAINER_OF(handle, struct serving, handle);
}

static struct question *find_question(const struct serving *serving, const char *name)
{
    for (size_t i = 0; i < serving->question_count; i++)
        if (strcmp(serving->questions[i].name, name) == 0)
            return &serving->questions[i];
    return NULL;
}

static struct question *note_question(struct serving *serving, const char *name)
{
    struct question *question = find_question(serving, name);
    if (!question) {
        question = APPEND(serving->questions, serving->question_count);
        question->name = string_copy(name);
    }
    return question;
}

static void blame(struct serving *serving, const char *name, const char *why)
{
    serving->options->blame(serving->options->context, name, why);
    serving->any_blamed = true;
}

static void refuse(troupe_options *handle, const char *name, const char *why)
{
    struct question *question = note_question(serving_of(handle), name);
    if (!question->blamed)
        blame(serving_of(handle), name, why);
    question->blamed = true;
}

static const struct plugin_option *ask(troupe_options *handle, const char *name)
{
    struct serving *serving = serving_of(handle);
    note_question(serving, name);
    for (size_t i = 0; i < serving->options->count; i++) {
        const struct plugin_option *option = &serving->options->items[i];
        if (strcmp(option->name, name) == 0 && (option->is_list || option->count > 0))
            return option;
    }
    return NULL;
}

static const char *read_text(troupe_options *handle, const char *name, const char *fallback)
{
    const struct plugin_option *option = ask(handle, name);
    if (option && option->is_list)
        refuse(handle, name, "expected one value, found a list");
    return option && !option->is_list ? option->values[0] : fallback;
}

static int64_t read_integer(troupe_options *handle, const char *name, int64_t value, int64_t least,
                            int64_t most)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_integer(text, least, most, &value, &err))
        refuse(handle, name, err.message);
    return value;
}

static size_t read_integers(troupe_options *handle, const char *name, int64_t *values, size_t capacity,
                            int64_t least, int64_t most)
{
    const struct plugin_option *option = ask(handle, name);
    if (!option)
        return 0;

    struct error err;
    bool good = true;
    if (!option->is_list)
        good = error_set(&err, false, "expected a list such as [1, 2], found %s",
                         phrase_quoted(option->values[0]).string);
    else if (option->count > capacity)
        good = error_set(&err, false, "has %zu items, and the limit is %zu", option->count, capacity);
    for (size_t i = 0; good && i < option->count; i++)
        good = scalar_integer(option->values[i], least, most, &values[i], &err);

    if (!good)
        refuse(handle, name, err.message);
    return good ? option->count : 0;
}

static double read_number(troupe_options *handle, const char *name, double value, double least, double most)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_number(text, (struct bounds){.least = least, .most = most}, &value, &err))
        refuse(handle, name, err.message);
    return value;
}

static bool read_boolean(troupe_options *handle, const char *name, bool value)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_boolean(text, &value, &err))
        refuse(handle, name, err.message);
    return value;
}

static int read_choice(troupe_options *handle, const char *name, const char *const *choices)
{
    struct error err;
    int index = 0;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_choice(text, choices, &index, &err))
        refuse(handle, name, err.message);
    return index;
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    verdict_vfail(&CONTAINER_OF(call, struct serving, handle.call)->verdict, format, arguments);
}

static void blame_unknown(struct serving *serving)
{
    for (size_t i = 0; i < serving->options->count; i++) {
        const char *name = serving->options->items[i].name;
        if (find_question(serving, name))
            continue;

        struct error err = {"unknown option"};
        struct spelling spelling = {.typed = name};
        for (size_t j = 0; j < serving->question_count; j++)
            spelling_offer(&spelling, serving->questions[j].name);
        spelling_advise(&spelling, "options", &err);
        blame(serving, name, err.message);
    }
}

bool plugin_options_serve(const struct plugin_options *options, plugin_create_hook create, void **self)
{
    static const troupe_options_api api = {
        .integer = read_integer,
        .integers = read_integers,
        .number = read_number,
        .boolean = read_boolean,
        .text = read_text,
        .choice = read_choice,
        .refuse = refuse,
    };
    struct serving serving = {.handle = {{fail}, &api}, .options = options};
    troupe_status returned = create ? create(self, &serving.handle) : TROUPE_OK;

    /* A hook that failed for a reason of its own may not have reached its other options. */
    struct error err;
    bool explained = serving.any_blamed && !serving.verdict.failed;
    if (!explained && verdict_take(&serving.verdict, returned, &err) != STATUS_OK)
        blame(&serving, NULL, err.message);
    else
        blame_unknown(&serving);

    for (size_t i = 0; i < serving.question_count; i++)
        free(serving.questions[i].name);
    free(serving.questions);
    return !serving.any_blamed;
}
