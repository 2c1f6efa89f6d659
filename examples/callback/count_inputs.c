/* A joinable that counts each epoch's samples across the workers, with an all-reduce in every step. */
#include <troupe/callback.h>

#include <stdlib.h>
#include <string.h>

static troupe_status create(void **self, troupe_options *options)
{
    *self = calloc(1, sizeof(double));
    return *self ? TROUPE_OK : troupe_fail(options, "out of memory");
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status add(double *total, troupe_trainer *trainer, double ours)
{
    if (troupe_all_reduce(trainer, &ours, 1, TROUPE_SUM) != TROUPE_OK)
        return TROUPE_FAILED;
    *total += ours;
    return TROUPE_OK;
}

static troupe_status count(void *self, troupe_trainer *trainer)
{
    return add(self, trainer, (double)troupe_samples(trainer));
}

/* A worker that has run out must still meet the others' all-reduce. */
static troupe_status shadow(void *self, troupe_trainer *trainer)
{
    return add(self, trainer, 0);
}

static troupe_status report(void *self, troupe_trainer *trainer, int is_last_joiner)
{
    double *total = self;
    troupe_log(trainer, "inputs", *total);
    if (is_last_joiner)
        troupe_log(trainer, "last_joiner", troupe_rank(trainer));
    *total = 0;
    return TROUPE_OK;
}

static troupe_status save(void *self, troupe_trainer *trainer)
{
    troupe_save_state(trainer, self, sizeof(double));
    return TROUPE_OK;
}

static troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    if (size != sizeof(double))
        return troupe_fail(trainer, "the checkpoint's state is not this plugin's");
    memcpy(self, state, size);
    return TROUPE_OK;
}

TROUPE_CALLBACK("count_inputs", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_JOINABLE(count, shadow, report), TROUPE_HOOK(on_save_checkpoint, save),
                TROUPE_HOOK(on_load_checkpoint, load));
