/* The host's side of a call into a plugin: remembers the first reason for failure. */
#pragma once

#include "base/error.h"

#include <troupe/plugin.h>

struct verdict {
    bool failed;
    bool is_broken; /* the reason is a peer, not the plugin */
    struct error reason;
};

/* For troupe_fail. Only the first reason is kept. */
void verdict_vfail(struct verdict *verdict, const char *format, va_list arguments);

/* For a plugin's misuse of the host, which fails the call whatever the hook returns. */
void verdict_fail(struct verdict *verdict, const char *format, ...) PRINTF_LIKE(2);

/* For the outcome of what the host did for the plugin. Returns whether it succeeded. */
bool verdict_note(struct verdict *verdict, enum status status, const struct error *err);

/* Judges a finished call, and readies `verdict` for the next. */
enum status verdict_take(struct verdict *verdict, troupe_status returned, struct error *err);
