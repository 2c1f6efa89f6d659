/* Which plugin's hook this process is in. It is kept in a page that the parent shares, so the parent can
 * tell however the process ended: by a stack overflow, by exit(), or with its signal handlers replaced. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdatomic.h>

struct crash_context {
    char who[104], hook[40]; /* `who` is empty outside plugins */

    /* Set by the parent, because its SIGTERM is lost if the kernel merges it with another sender's. */
    atomic_bool is_told_to_stop;
};

/* One thread only. `hook` may be NULL. */
void crash_context_enter(const char *who, const char *hook);
void crash_context_leave(void);
const struct crash_context *crash_context_own(void);

/* The parent's side. It gives *fd to the child, and ends its view with crash_context_release. */
enum status crash_context_create(int *fd, struct crash_context **out, struct error *err);
void crash_context_release(const struct crash_context *view);

/* Appends " in callback x: hook y", or nothing. */
void crash_context_describe(const struct crash_context *view, struct text *out);

/* The child's side. Closes `fd`. */
enum status crash_context_adopt(int fd, struct error *err);
