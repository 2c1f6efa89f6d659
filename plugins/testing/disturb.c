/* The callback with which `troupe plugin test` kills workers. Of a job of `steps` steps, up to `kills` die,
 * in this order: the last rank inside a step, rank 1 in a validation, and rank 0 between two hooks, where it
 * has no request that could be lost with it. */
#include <troupe/callback.h>

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIRST_DELAY_US = 10000, MAX_DELAY_US = 1000000 };

struct disturbance {
    int64_t kills, steps;
    const char *marks; /* the start of the paths of the files that note each kill */
    int most_workers;
    unsigned delay_us;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct disturbance *disturbance = *self = calloc(1, sizeof *disturbance);
    if (!disturbance)
        return troupe_fail(options, "out of memory");
    disturbance->kills = troupe_option_integer(options, "kills", 0, 0, 3);
    disturbance->steps = troupe_option_integer(options, "steps", 0, 0, INT64_MAX);
    disturbance->marks = troupe_option_text(options, "marks", "");
    disturbance->delay_us = FIRST_DELAY_US;
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status kill_once(const struct disturbance *disturbance, troupe_trainer *trainer, int number,
                               int rank)
{
    if (number > disturbance->kills || troupe_rank(trainer) != rank ||
        troupe_step(trainer) < disturbance->steps * number / 5)
        return TROUPE_OK;

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s-%d", disturbance->marks, number);
    if (open(path, O_WRONLY | O_CREAT | O_EXCL, 0600) >= 0)
        raise(SIGKILL);
    return TROUPE_OK;
}

/* A group that has shrunk slows down, so that the job is still there when its new worker comes. */
static troupe_status in_step(void *self, troupe_trainer *trainer)
{
    struct disturbance *disturbance = self;
    int workers = troupe_world_size(trainer);
    if (workers < disturbance->most_workers && disturbance->delay_us < MAX_DELAY_US) {
        usleep(disturbance->delay_us);
        disturbance->delay_us += disturbance->delay_us / 2;
    }
    disturbance->most_workers = workers > disturbance->most_workers ? workers : disturbance->most_workers;
    return kill_once(disturbance, trainer, 1, workers - 1);
}

static troupe_status in_validation(void *self, troupe_trainer *trainer)
{
    return kill_once(self, trainer, 2, 1);
}

static troupe_status between_hooks(void *self, troupe_trainer *trainer)
{
    return kill_once(self, trainer, 3, 0);
}

TROUPE_CALLBACK("disturb", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_after_backward, in_step),
                TROUPE_HOOK(on_validation_batch_start, in_validation),
                TROUPE_HOOK(on_train_epoch_end, between_hooks));
