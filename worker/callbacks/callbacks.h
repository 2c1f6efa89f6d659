/* Fires the hooks of a job's callbacks. `hook` is a TROUPE_ID_ throughout. Training thread only.
 *
 * A hook fires inside an attempt, yet changes its callback's state. So calls are numbered, alike on all
 * workers, and when an attempt is made again those that are done are skipped. */
#pragma once

#include "worker/callbacks/hook_call.h"

struct callbacks {
    struct hook_call call;
    struct call_count count;
    uint64_t logged; /* the tick up to which on_log has had the metrics */
    bool are_set_up; /* setup has fired, and teardown has not */
};

/* Borrows `view`. The plugins are its workload's. */
void callbacks_open(struct callbacks *callbacks, const struct training_view *view);

/* Accepts a zeroed one. */
void callbacks_close(struct callbacks *callbacks);

/* The first callback from `first` on that has the hook, or SIZE_MAX. */
size_t callbacks_find(const struct callbacks *callbacks, int hook, size_t first);

static inline bool callbacks_have(const struct callbacks *callbacks, int hook)
{
    return callbacks_find(callbacks, hook, 0) != SIZE_MAX;
}

enum status callbacks_fire_one(struct callbacks *callbacks, size_t index, int hook, struct error *err);
enum status callbacks_fire(struct callbacks *callbacks, int hook, struct error *err);

/* After a reshard or a restore: takes the numbering back to the latest tick, and fires on_membership_change
 * if the job goes on from survivors. */
enum status callbacks_begin_generation(struct callbacks *callbacks, bool is_restored, struct error *err);

/* The calls below have no number, and so are always made. */

enum status callbacks_fire_unnumbered(struct callbacks *callbacks, size_t index, int hook, struct error *err);
enum status callbacks_fire_all_unnumbered(struct callbacks *callbacks, int hook, struct error *err);

/* Fires on_log, if there are new metrics. */
enum status callbacks_log(struct callbacks *callbacks, struct error *err);

/* Puts each callback's state into the run's, and into `call.files`, until it is dropped. Unless it
 * `is_wanted`, the hooks fire all the same. */
enum status callbacks_save(struct callbacks *callbacks, bool is_wanted, struct error *err);
void callbacks_drop_saved(struct callbacks *callbacks);

/* If they are set up: on_exception unless `message` is NULL, then teardown. Their failures are only printed.
 */
void callbacks_abandon(struct callbacks *callbacks, const char *message);
