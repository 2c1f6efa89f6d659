/* Periodic clean-up of the work folder, on a thread of its own. It sweeps the cache, and tries again to write
 * back the working directories that were kept. A kept directory is removed only when the scheduler has all of
 * it. */
#pragma once

#include "worker/node/working_dir.h"

struct housekeeping {
    const struct dir_settings *settings;
    struct helper_thread helper;
    atomic_bool were_tried;   /* all kept directories, with the scheduler reachable */
    struct string_map logged; /* the kept directories whose error has been logged */
};

/* Borrows `settings`. */
enum status housekeeping_start(struct housekeeping *housekeeping, const struct dir_settings *settings,
                               struct error *err);

/* Accepts a zeroed one. */
void housekeeping_stop(struct housekeeping *housekeeping);
