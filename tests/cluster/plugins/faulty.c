/* A callback that averages the losses, with a `fault` that `troupe plugin test` must find. */
#include <troupe/callback.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum fault {
    NONE,
    FORGETS,
    COLLECTIVES,
    CRASHES,
    CRASHES_ON_LOAD,
    OVERFLOWS,
    CALLS_NOWHERE,
    IGNORES_FIRST,
    IS_RANDOM
};

struct faulty {
    enum fault fault;
    double steps, losses;
    troupe_tensor_state indices;
};

static troupe_status create(void **self, troupe_options *options)
{
    static const char *const faults[] = {
        "none",      "forgets",       "collectives",   "crashes",   "crashes_on_load",
        "overflows", "calls_nowhere", "ignores_first", "is_random", NULL};
    struct faulty *faulty = *self = calloc(1, sizeof *faulty);
    if (!faulty)
        return troupe_fail(options, "out of memory");
    faulty->fault = (enum fault)troupe_option_choice(options, "fault", faults);
    if (faulty->fault == IGNORES_FIRST)
        faulty->indices = troupe_declare_tensor_state(options, "indices", TROUPE_FROM_ZEROS);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static double *volatile nowhere;
static void (*volatile nothing)(void);

__attribute__((noinline)) static void store_nowhere(double value)
{
    *nowhere = value;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
__attribute__((noinline)) static int recurse(const volatile char *outer)
{
    volatile char frame[4096] = {*outer};
    return frame[0] ? recurse(frame) + frame[1] : 0;
}

static troupe_status count_step(void *self, troupe_trainer *trainer)
{
    struct faulty *faulty = self;
    faulty->steps++;
    faulty->losses += troupe_loss(trainer);
    if (faulty->fault == CRASHES && faulty->steps == 3)
        store_nowhere(faulty->losses);
    if (faulty->fault == CALLS_NOWHERE)
        nothing();
    if (faulty->fault == IS_RANDOM && troupe_rank(trainer) == 0)
        troupe_set_learning_rate(trainer, 1e-9 * getpid());
    if (faulty->fault == OVERFLOWS)
        faulty->losses = recurse("x");
    if (faulty->fault == COLLECTIVES && troupe_rank(trainer) == 0)
        return troupe_all_reduce(trainer, &faulty->losses, 1, TROUPE_MEAN);

    troupe_log(trainer, "mean_loss", faulty->losses / faulty->steps);
    return TROUPE_OK;
}

static troupe_status number_elements(void *self, troupe_trainer *trainer)
{
    const struct faulty *faulty = self;
    size_t count = 0;
    const troupe_state_part *parts =
        faulty->fault == IGNORES_FIRST ? troupe_state_parts(trainer, faulty->indices, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < parts[i].weights.count; j++)
            parts[i].state[j] = (float)j;
    return TROUPE_OK;
}

static size_t saved_bytes(const struct faulty *faulty)
{
    return (faulty->fault == FORGETS ? 1 : 2) * sizeof(double);
}

static troupe_status save(void *self, troupe_trainer *trainer)
{
    const struct faulty *faulty = self;
    troupe_save_state(trainer, (double[]){faulty->steps, faulty->losses}, saved_bytes(faulty));
    return TROUPE_OK;
}

static troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    struct faulty *faulty = self;
    double saved[2] = {0};
    if (size != saved_bytes(faulty))
        return troupe_fail(trainer, "its saved state is not its own");
    memcpy(saved, state, size);
    if (faulty->fault == CRASHES_ON_LOAD)
        store_nowhere(saved[0]);

    faulty->steps = saved[0];
    faulty->losses = saved[1];
    return TROUPE_OK;
}

TROUPE_CALLBACK("faulty", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_after_optimizer_step, number_elements),
                TROUPE_HOOK(on_train_batch_end, count_step), TROUPE_HOOK(on_save_checkpoint, save),
                TROUPE_HOOK(on_load_checkpoint, load));
