#include "plugins/loader/table.h"

#include "base/spelling.h"
#include "base/text.h"

#include <assert.h>
#include <string.h>

static enum status check_header(const troupe_plugin *entry, const struct plugin_kind *kind, struct error *err)
{
    if (entry->abi_major != TROUPE_ABI_MAJOR || entry->abi_minor > TROUPE_ABI_MINOR)
        return error_set(err, STATUS_INVALID,
                         "ABI version: expected %d.%d or an older minor version, found %d.%d; "
                         "rebuild it with this troupe's headers",
                         TROUPE_ABI_MAJOR, TROUPE_ABI_MINOR, entry->abi_major, entry->abi_minor);
    if (entry->size != sizeof *entry)
        return error_set(err, STATUS_INVALID, "size of troupe_plugin: expected %zu bytes, found %u",
                         sizeof *entry, entry->size);
    if (!entry->kind || !entry->name || !entry->hooks)
        return error_set(err, STATUS_INVALID, "its troupe_entry is incomplete");
    if (strcmp(entry->kind, kind->name) != 0)
        return error_set(err, STATUS_INVALID, "expected a %s plugin, found a %s plugin", kind->name,
                         entry->kind);
    if (entry->payload_size != kind->payload)
        return error_set(err, STATUS_INVALID,
                         "size of the structs passed to hooks: expected %zu bytes, found %u", kind->payload,
                         entry->payload_size);
    return STATUS_OK;
}

static enum status bind_form(const troupe_hook *hook, const struct hook_rule *rule, struct bound_hook *bound,
                             struct error *err)
{
    if (bound->function)
        return error_set(err, STATUS_INVALID, "hook %s is registered twice", hook->name);

    for (int form = 0; rule->forms[form]; form++) {
        if (strcmp(hook->signature, rule->forms[form]) == 0) {
            *bound = (struct bound_hook){hook->function, form};
            return STATUS_OK;
        }
    }

    struct text expected = {0};
    for (int form = 0; rule->forms[form]; form++)
        text_printf(&expected, "%s%s", form ? " or " : "", rule->forms[form]);
    error_format(err, "hook %s: expected %s, found %s", hook->name, text_string(&expected), hook->signature);
    text_free(&expected);
    return STATUS_INVALID;
}

const char *hook_method_name(const troupe_hook *hook)
{
    static const char prefix[] = "method ";
    return strncmp(hook->name, prefix, strlen(prefix)) == 0 ? hook->name + strlen(prefix) : NULL;
}

/* Methods stay in the plugin's own list, and are only checked. */
static enum status check_method(const troupe_hook *first, const troupe_hook *hook,
                                const struct plugin_kind *kind, struct error *err)
{
    struct bound_hook bound = {0};
    for (const troupe_hook *earlier = first; earlier < hook; earlier++)
        if (strcmp(earlier->name, hook->name) == 0)
            bound.function = earlier->function;
    return bind_form(hook, kind->method, &bound, err);
}

static enum status bind_hook(const troupe_hook *first, const troupe_hook *hook,
                             const struct plugin_kind *kind, struct hook_table *table, struct error *err)
{
    if (!hook->name || !hook->signature || !hook->function)
        return error_set(err, STATUS_INVALID, "a hook lacks its name, signature or function");
    if (kind->method && hook_method_name(hook))
        return check_method(first, hook, kind, err);

    for (size_t i = 0; i < plugin_kind_common.hook_count; i++)
        if (strcmp(hook->name, plugin_kind_common.hooks[i].name) == 0)
            return bind_form(hook, &plugin_kind_common.hooks[i], &table->common[i], err);
    for (size_t i = 0; i < kind->hook_count; i++)
        if (strcmp(hook->name, kind->hooks[i].name) == 0)
            return bind_form(hook, &kind->hooks[i], &table->hooks[i], err);

    struct spelling spelling = {.typed = hook->name};
    for (size_t i = 0; i < kind->hook_count; i++)
        spelling_offer(&spelling, kind->hooks[i].name);
    error_format(err, "a %s has no hook %s", kind->name, format_quoted(hook->name).string);
    spelling_advise(&spelling, "hooks", err);
    return STATUS_INVALID;
}

static enum status check_complete(const struct hook_table *table, const struct plugin_kind *kind,
                                  struct error *err)
{
    for (size_t i = 0; kind->needs_every_hook && i < kind->hook_count; i++)
        if (!table->hooks[i].function)
            return error_set(err, STATUS_INVALID, "a %s needs the hook %s", kind->name, kind->hooks[i].name);

    for (const int *present = kind->together; present && *present >= 0; present++)
        for (const int *absent = kind->together; *absent >= 0; absent++)
            if (table->hooks[*present].function && !table->hooks[*absent].function)
                return error_set(err, STATUS_INVALID, "hook %s needs the hook %s beside it",
                                 kind->hooks[*present].name, kind->hooks[*absent].name);
    return STATUS_OK;
}

enum status hook_table_bind(const troupe_plugin *entry, const struct plugin_kind *kind,
                            struct hook_table *out, struct error *err)
{
    assert(kind->hook_count <= TABLE_MAX_HOOKS);
    *out = (struct hook_table){0};

    enum status status = check_header(entry, kind, err);
    for (uint32_t i = 0; status == STATUS_OK && i < entry->hook_count; i++)
        status = bind_hook(entry->hooks, &entry->hooks[i], kind, out, err);
    return status == STATUS_OK ? check_complete(out, kind, err) : status;
}
