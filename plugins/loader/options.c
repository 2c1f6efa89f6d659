#include "plugins/loader/options.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "base/spelling.h"
#include "plugins/loader/call_result.h"

#include <troupe/trainer.h>

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct option_reader {
    troupe_options handle;
    const struct plugin_options *options;
    struct requested_options *asked;
    struct call_result call_result;
    bool any_reported;
};

static struct option_reader *reader_of(troupe_options *handle)
{
    return CONTAINER_OF(handle, struct option_reader, handle);
}

static struct requested_option *find_requested(const struct option_reader *reader, const char *name)
{
    for (size_t i = 0; i < reader->asked->count; i++)
        if (strcmp(reader->asked->items[i].name, name) == 0)
            return &reader->asked->items[i];
    return NULL;
}

static struct requested_option *note_requested(struct option_reader *reader, const char *name)
{
    struct requested_option *requested_option = find_requested(reader, name);
    if (!requested_option) {
        requested_option = APPEND(reader->asked->items, reader->asked->count);
        requested_option->name = string_copy(name);
    }
    return requested_option;
}

static void report(struct option_reader *reader, const char *name, const char *why)
{
    reader->options->report(reader->options->context, name, why);
    reader->any_reported = true;
}

static void refuse(troupe_options *handle, const char *name, const char *why)
{
    struct requested_option *requested_option = note_requested(reader_of(handle), name);
    if (!requested_option->has_error)
        report(reader_of(handle), name, why);
    requested_option->has_error = true;
}

static const struct plugin_option *ask(troupe_options *handle, const char *name)
{
    struct option_reader *reader = reader_of(handle);
    note_requested(reader, name);
    for (size_t i = 0; i < reader->options->count; i++) {
        const struct plugin_option *option = &reader->options->items[i];
        if (strcmp(option->name, name) == 0 && (option->is_list || option->count > 0))
            return option;
    }
    return NULL;
}

/* Empty, for the caller to fill. */
static struct text *canonical_value(troupe_options *handle, const char *name)
{
    struct text *value = &note_requested(reader_of(handle), name)->value;
    text_truncate(value, 0);
    return value;
}

static const char *read_text(troupe_options *handle, const char *name, const char *fallback)
{
    const struct plugin_option *option = ask(handle, name);
    if (option && option->is_list)
        refuse(handle, name, "expected one value, found a list");

    const char *value = option && !option->is_list ? option->values[0] : fallback;
    text_printf(canonical_value(handle, name), "%s", value ? value : "");
    return value;
}

static const char *read_file(troupe_options *handle, const char *name, const char *fallback)
{
    struct error err;
    const struct plugin_options *options = reader_of(handle)->options;
    const char *text = read_text(handle, name, fallback);
    if (!text || !options->check_file || options->check_file(text, &err) == STATUS_OK)
        return text;
    refuse(handle, name, err.message);
    return fallback;
}

static int64_t read_integer(troupe_options *handle, const char *name, int64_t value, int64_t least,
                            int64_t most)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_integer(text, least, most, &value, &err))
        refuse(handle, name, err.message);
    text_printf(canonical_value(handle, name), "%" PRId64, value);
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
                         format_quoted(option->values[0]).string);
    else if (option->count > capacity)
        good = error_set(&err, false, "has %zu items, and the limit is %zu", option->count, capacity);
    for (size_t i = 0; good && i < option->count; i++)
        good = scalar_integer(option->values[i], least, most, &values[i], &err);

    if (!good)
        refuse(handle, name, err.message);
    struct text *value = canonical_value(handle, name);
    for (size_t i = 0; good && i < option->count; i++)
        text_printf(value, "%s%" PRId64 "%s", i ? ", " : "[", values[i], i + 1 < option->count ? "" : "]");
    return good ? option->count : 0;
}

static double read_number(troupe_options *handle, const char *name, double value, double least, double most)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_number(text, (struct bounds){.least = least, .most = most}, &value, &err))
        refuse(handle, name, err.message);
    text_printf(canonical_value(handle, name), "%s", format_number(value).string);
    return value;
}

static bool read_boolean(troupe_options *handle, const char *name, bool value)
{
    struct error err;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_boolean(text, &value, &err))
        refuse(handle, name, err.message);
    text_printf(canonical_value(handle, name), "%s", value ? "true" : "false");
    return value;
}

static int read_choice(troupe_options *handle, const char *name, const char *const *choices)
{
    struct error err;
    int index = 0;
    const char *text = read_text(handle, name, NULL);
    if (text && !scalar_choice(text, choices, &index, &err))
        refuse(handle, name, err.message);
    text_printf(canonical_value(handle, name), "%s", choices[index]);
    return index;
}

static int declare_tensor_state(troupe_options *handle, const char *name, int start)
{
    struct option_reader *reader = reader_of(handle);
    struct requested_options *asked = reader->asked;
    bool is_good = name && fnmatch("+([a-zA-Z0-9_])", name, FNM_EXTMATCH) == 0;
    for (size_t i = 0; is_good && i < asked->state_count; i++)
        is_good = strcmp(name, asked->states[i].name) != 0;

    if (!is_good)
        call_result_fail(&reader->call_result,
                         "the tensor state %s needs a name of its own, of letters, digits and _",
                         format_quoted(name ? name : "").string);
    else if (start != TROUPE_FROM_ZEROS && start != TROUPE_FROM_WEIGHTS)
        call_result_fail(&reader->call_result,
                         "the tensor state %s needs TROUPE_FROM_ZEROS or TROUPE_FROM_WEIGHTS", name);
    else if (asked->state_count == PLUGIN_MAX_TENSOR_STATES)
        call_result_fail(&reader->call_result, "a callback may have %d tensor states",
                         PLUGIN_MAX_TENSOR_STATES);
    else
        *APPEND(asked->states, asked->state_count) =
            (struct declared_state){string_copy(name), start == TROUPE_FROM_WEIGHTS};
    return (int)asked->state_count - 1;
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct option_reader, handle.call)->call_result, format, arguments);
}

static void report_unknown(struct option_reader *reader)
{
    for (size_t i = 0; i < reader->options->count; i++) {
        const char *name = reader->options->items[i].name;
        if (find_requested(reader, name))
            continue;

        struct error err = {"unknown option"};
        struct spelling spelling = {.typed = name};
        for (size_t j = 0; j < reader->asked->count; j++)
            spelling_offer(&spelling, reader->asked->items[j].name);
        spelling_advise(&spelling, "options", &err);
        report(reader, name, err.message);
    }
}

bool plugin_options_apply(const struct plugin_options *options, plugin_create_hook create, void **self,
                          struct requested_options *asked)
{
    static const troupe_options_api api = {
        .integer = read_integer,
        .integers = read_integers,
        .number = read_number,
        .boolean = read_boolean,
        .text = read_text,
        .choice = read_choice,
        .refuse = refuse,
        .file = read_file,
        .tensor_state = declare_tensor_state,
    };
    struct option_reader reader = {.handle = {{fail}, &api}, .options = options, .asked = asked};
    troupe_status returned = create ? create(self, &reader.handle) : TROUPE_OK;

    /* A hook that failed for a reason of its own may not have reached its other options. */
    struct error err;
    bool explained = reader.any_reported && !reader.call_result.failed;
    if (!explained && call_result_take(&reader.call_result, returned, &err) != STATUS_OK)
        report(&reader, NULL, err.message);
    else
        report_unknown(&reader);

    return !reader.any_reported;
}

void requested_options_free(struct requested_options *requested_options)
{
    for (size_t i = 0; i < requested_options->count; i++) {
        free(requested_options->items[i].name);
        text_free(&requested_options->items[i].value);
    }
    free(requested_options->items);
    for (size_t i = 0; i < requested_options->state_count; i++)
        free(requested_options->states[i].name);
    free(requested_options->states);
    *requested_options = (struct requested_options){0};
}
