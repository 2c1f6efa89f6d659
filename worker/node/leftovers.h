/* Looks after the work folder, on a thread of its own: now and then it sweeps the cache, and tries again to
 * return the working directories that were kept. One is removed only when the scheduler has all of it. */
#pragma once

#include "worker/node/working_dir.h"

struct leftovers {
    const struct dir_settings *settings;
    struct helper_thread helper;
    atomic_bool were_tried;      /* all of them, with the scheduler there */
    struct string_map explained; /* the kept directories that our log has told of */
};

/* Borrows `settings`. */
enum status leftovers_start(struct leftovers *leftovers, const struct dir_settings *settings,
                            struct error *err);

/* Accepts a zeroed one. */
void leftovers_stop(struct leftovers *leftovers);
