/* Which plugin's hook this process is in. It is kept in a page that the parent shares, so the parent can
 * tell however the process ended: by a stack overflow, by exit(), or with its signal handlers replaced. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdatomic.h>

struct whereabouts {
    char who[104], hook[40]; /* `who` is empty outside plugins */

    /* The parent's to set. Its SIGTERM is lost if it merges with someone else's. */
    atomic_bool is_told_to_stop;
};

/* One thread only. `hook` may be NULL. */
void whereabouts_enter(const char *who, const char *hook);
void whereabouts_leave(void);
const struct whereabouts *whereabouts_own(void);

/* The parent's side. It gives *fd to the child, and ends its view with whereabouts_release. */
enum status whereabouts_create(int *fd, struct whereabouts **out, struct error *err);
void whereabouts_release(const struct whereabouts *view);

/* Appends " in callback x: hook y", or nothing. */
void whereabouts_describe(const struct whereabouts *view, struct text *out);

/* The child's side. Closes `fd`. */
enum status whereabouts_adopt(int fd, struct error *err);

/* For a process that nobody watches: a crash inside a plugin is printed, and exits with status 2. */
void whereabouts_report_crashes(void);
