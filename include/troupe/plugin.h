/* What every troupe plugin has in common: a version, a table of hooks, failure and options.
 * Include <troupe/callback.h>, <troupe/model.h> or <troupe/actor.h> rather than this. Compiles as C11 and
 * C++11.
 *
 * A plugin links against nothing. It exports one symbol, troupe_entry, and reaches troupe through
 * the handles that its hooks receive. A handle is valid until the hook returns, on the hook's thread.
 *
 * Within a major version, tables and structs only grow at their end, so a plugin built against an
 * older minor version keeps working. */
#ifndef TROUPE_PLUGIN_H
#define TROUPE_PLUGIN_H

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "signature.h"

#define TROUPE_ABI_MAJOR 1
#define TROUPE_ABI_MINOR 4

typedef int32_t troupe_status;
enum { TROUPE_OK = 0, TROUPE_FAILED = 1 };

/* Registers `function` for `hook`. A misspelt hook or a wrong signature does not compile. */
#define TROUPE_HOOK(hook, function) \
    { \
        &#hook[0 * TROUPE_ID_##hook], TROUPE_SIGNATURE_(hook, function), (void (*)(void)) & function \
    }

/* `return troupe_fail(handle, "why %d", n);` ends the job with that message, unless the job can go on
 * without this worker's node and the failure does not follow it. Any handle will do. */
#define troupe_fail(handle, ...) troupe_fail_(&(handle)->call, __VA_ARGS__)

/* Two optional hooks that every kind of plugin has:
 *
 *   create(void **self, troupe_options *options)
 *       Reads the options and sets *self, which every other hook then receives. It also runs in
 *       `troupe check`, so it should not start work.
 *   destroy(void *self)
 *       Runs last, if *self was set, even when create failed. */
#define TROUPE_ARGS_CREATE (void **, troupe_options *)
#define TROUPE_ARGS_DESTROY (void *)
#define TROUPE_FORMS_create(X, hook) X(hook, CREATE)
#define TROUPE_FORMS_destroy(X, hook) X(hook, DESTROY)
#define TROUPE_COMMON_HOOKS(X) X(create) X(destroy)

/* The ABI. Plugins use it through the macros and functions of these headers. */

typedef struct troupe_call troupe_call;
struct troupe_call {
    void (*set_error)(troupe_call *call, const char *format, va_list arguments);
};

typedef struct troupe_hook {
    const char *name;
    const char *signature;
    void (*function)(void);
} troupe_hook;

typedef struct troupe_plugin {
    uint16_t abi_major, abi_minor; /* these two never move, whatever the version */
    uint32_t size;                 /* of this struct */
    const char *kind;
    const char *name;
    const troupe_hook *hooks;
    uint32_t hook_count;
    uint32_t payload_size; /* of the struct that this kind of plugin reads */
} troupe_plugin;

typedef struct troupe_options troupe_options;

typedef struct troupe_options_api {
    int64_t (*integer)(troupe_options *, const char *, int64_t, int64_t, int64_t);
    size_t (*integers)(troupe_options *, const char *, int64_t *, size_t, int64_t, int64_t);
    double (*number)(troupe_options *, const char *, double, double, double);
    bool (*boolean)(troupe_options *, const char *, bool);
    const char *(*text)(troupe_options *, const char *, const char *);
    int (*choice)(troupe_options *, const char *, const char *const *);
    void (*refuse)(troupe_options *, const char *, const char *);
    const char *(*file)(troupe_options *, const char *, const char *);
    int (*tensor_state)(troupe_options *, const char *, int);
} troupe_options_api;

struct troupe_options {
    troupe_call call;
    const troupe_options_api *api;
};

#define TROUPE_PLUGIN_(kind, payload, name, ...) \
    static const troupe_hook troupe_hooks_[] = {__VA_ARGS__}; \
    TROUPE_EXTERN_ __attribute__((visibility("default"))) const troupe_plugin troupe_entry; \
    const troupe_plugin troupe_entry = {TROUPE_ABI_MAJOR, \
                                        TROUPE_ABI_MINOR, \
                                        sizeof(troupe_plugin), \
                                        kind, \
                                        name, \
                                        troupe_hooks_, \
                                        sizeof troupe_hooks_ / sizeof *troupe_hooks_, \
                                        sizeof(payload)}

TROUPE_DECLARE_HOOKS_(TROUPE_COMMON_HOOKS)

__attribute__((format(printf, 2, 3))) static inline troupe_status troupe_fail_(troupe_call *call,
                                                                               const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    call->set_error(call, format, arguments);
    va_end(arguments);
    return TROUPE_FAILED;
}

/* Options are the keys beside `plugin` in the job file. Each reader returns `fallback` when the
 * option is absent or wrong. A wrong value refuses the job, with its file and line, and so does an
 * option that create never asks for. */

static inline int64_t troupe_option_integer(troupe_options *options, const char *name, int64_t fallback,
                                            int64_t least, int64_t most)
{
    return options->api->integer(options, name, fallback, least, most);
}

/* Reads a list of at most `capacity` and returns its length, 0 when absent or wrong. */
static inline size_t troupe_option_integers(troupe_options *options, const char *name, int64_t *values,
                                            size_t capacity, int64_t least, int64_t most)
{
    return options->api->integers(options, name, values, capacity, least, most);
}

static inline double troupe_option_number(troupe_options *options, const char *name, double fallback,
                                          double least, double most)
{
    return options->api->number(options, name, fallback, least, most);
}

static inline bool troupe_option_boolean(troupe_options *options, const char *name, bool fallback)
{
    return options->api->boolean(options, name, fallback);
}

/* The text lives as long as the plugin. */
static inline const char *troupe_option_text(troupe_options *options, const char *name, const char *fallback)
{
    return options->api->text(options, name, fallback);
}

/* Like troupe_option_text, for the name of a file or folder that a callback may write in the results. */
static inline const char *troupe_option_file(troupe_options *options, const char *name, const char *fallback)
{
    return options->api->file(options, name, fallback);
}

/* Returns an index in `choices`, which ends with NULL. The first is the fallback. */
static inline int troupe_option_choice(troupe_options *options, const char *name, const char *const *choices)
{
    return options->api->choice(options, name, choices);
}

/* Refuses the job, with an error at that option. Only an option's first error is reported. */
static inline troupe_status troupe_option_refuse(troupe_options *options, const char *name, const char *why)
{
    options->api->refuse(options, name, why);
    return TROUPE_FAILED;
}

#endif
