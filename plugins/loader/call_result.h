/* The host's side of a call into a plugin: remembers the first reason for failure. */
#pragma once

#include "base/error.h"

#include <troupe/plugin.h>

struct call_result {
    bool failed;
    enum status excuse; /* STATUS_OK, unless the reason is a peer or the device, and not the plugin */
    struct error reason;
};

/* For troupe_fail. Only the first reason is kept. */
void call_result_vfail(struct call_result *result, const char *format, va_list arguments);

/* For a plugin's misuse of the host, which fails the call whatever the hook returns. */
void call_result_fail(struct call_result *result, const char *format, ...) PRINTF_LIKE(2);

/* For the outcome of what the host did for the plugin. Returns whether it succeeded. */
bool call_result_note(struct call_result *result, enum status status, const struct error *err);

/* Returns a finished call's status, and resets the result for the next call. */
enum status call_result_take(struct call_result *result, troupe_status returned, struct error *err);
