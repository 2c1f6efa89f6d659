/* The stock `epoch_stats` callback: how long each epoch took, validation included, and the peak
 * memory so far. Both are means over the workers. */
#include <troupe/callback.h>

#include <stdlib.h>
#include <time.h>

struct stats {
    double epoch_began;
};

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static troupe_status create(void **self, troupe_options *options)
{
    *self = calloc(1, sizeof(struct stats));
    return *self ? TROUPE_OK : troupe_fail(options, "out of memory");
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status begin_epoch(void *self, troupe_trainer *trainer)
{
    (void)trainer;
    struct stats *stats = self;
    stats->epoch_began = seconds_now();
    return TROUPE_OK;
}

static troupe_status end_epoch(void *self, troupe_trainer *trainer)
{
    const struct stats *stats = self;
    troupe_log(trainer, "epoch_time_s", seconds_now() - stats->epoch_began);
    troupe_log(trainer, "peak_memory_mib", (double)troupe_peak_memory(trainer) / (1 << 20));
    return TROUPE_OK;
}

TROUPE_CALLBACK("epoch_stats", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_train_epoch_start, begin_epoch), TROUPE_HOOK(on_train_epoch_end, end_epoch));
