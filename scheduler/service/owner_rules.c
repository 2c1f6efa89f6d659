#include "scheduler/service/owner_rules.h"

#include "base/path.h"
#include "scheduler/state/demand.h"
#include "scheduler/state/owner.h"

#include <inttypes.h>
#include <math.h>

/* The scheduler reads and writes there as its own user, who can reach every owner's results. */
static enum status check_checkpoint_dir(const StoredOwner *owner, const JobSpec *spec, struct error *err)
{
    const char *dir = spec->checkpoint ? spec->checkpoint->dir : "", *root = owner->settings->checkpoint_root;
    if (!*dir || owner->is_administrator ||
        (*root && *dir == '/' && path_is_confined(dir + 1) && path_lies_within(dir, root)))
        return STATUS_OK;
    if (*root)
        return error_set(err, STATUS_INVALID,
                         "checkpoint.dir: must be a plain path below %s, which must exist on the scheduler",
                         root);
    return error_set(err, STATUS_INVALID,
                     "checkpoint.dir: leave it out, or have an administrator give you a folder with "
                     "`troupe owner %s checkpoint_root=DIR`",
                     owner->name);
}

enum status owner_check_keys(const StoredOwner *owner, const JobSpec *spec, struct error *err)
{
    enum { LONGEST_STOP_SECONDS = 600 };
    if (owner->settings->time_limit_case &&
        spec->recovery->stop_timeout > LONGEST_STOP_SECONDS * INT64_C(1000))
        return error_set(err, STATUS_INVALID,
                         "recovery.stop_timeout: may be at most %s, since %s has a time limit",
                         format_duration(LONGEST_STOP_SECONDS).string, owner->name);
    return check_checkpoint_dir(owner, spec, err);
}

static enum status check_size(const StoredOwner *owner, const JobSpec *spec, struct error *err)
{
    struct owner_limits limits = owner_limits_of(owner->settings);
    struct resources each = resources_of(spec->resources);
    if (each.cpus * (double)spec->workers->min > (double)limits.cpus)
        return error_set(err, STATUS_INVALID, "it needs %g CPUs, and %s may hold %" PRId64 " at once",
                         each.cpus * (double)spec->workers->min, owner->name, limits.cpus);
    if (each.gpu_shares * spec->workers->min > limits.gpu_shares)
        return error_set(err, STATUS_INVALID, "it needs %g GPUs, and %s may hold %g at once",
                         spec->resources->gpus * (double)spec->workers->min, owner->name,
                         owner->settings->gpus);
    return STATUS_OK;
}

enum status owner_admit(const StoredOwner *owner, JobSpec *spec, struct error *err)
{
    const OwnerSettings *settings = owner->settings;
    int64_t longest_ms = settings->time_limit_case ? llround(settings->seconds * 1e3) : INT64_MAX;
    if (spec->time_limit == 0 && settings->time_limit_case)
        spec->time_limit = longest_ms;
    if (spec->time_limit > longest_ms)
        return error_set(err, STATUS_INVALID, "time_limit: a job of %s's may run for at most %s", owner->name,
                         format_duration(settings->seconds).string);
    if (spec->priority > settings->priority && !owner->is_administrator)
        return error_set(err, STATUS_INVALID,
                         "priority: %s may ask for at most %" PRId64
                         ", since a higher one takes room from other "
                         "owners; give the jobs that can wait a lower one",
                         owner->name, settings->priority);

    enum status status = check_size(owner, spec, err);
    return status == STATUS_OK ? owner_check_keys(owner, spec, err) : status;
}
