/* The stock `ema` callback: an exponential moving average of the weights, as torch's AveragedModel keeps it
 * with get_ema_multi_avg_fn. Validation uses the average, and the end of training saves it. */
#include <troupe/callback.h>

#include <stdlib.h>
#include <string.h>

struct ema {
    double decay;
    const char *file;
    troupe_tensor_state average;
    int64_t updates; /* the only state that troupe does not keep for it */
};

static troupe_status create(void **self, troupe_options *options)
{
    struct ema *ema = *self = calloc(1, sizeof *ema);
    if (!ema)
        return troupe_fail(options, "out of memory");
    ema->decay = troupe_option_number(options, "decay", 0.999, 0, 1);
    ema->file = troupe_option_file(options, "file", "ema.safetensors");
    ema->average = troupe_declare_tensor_state(options, "average", TROUPE_FROM_WEIGHTS);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

/* The average begins with the weights of the first update. */
static troupe_status update(void *self, troupe_trainer *trainer)
{
    struct ema *ema = self;
    float weight = ema->updates++ == 0 ? 1 : (float)(1 - ema->decay);
    size_t count;
    const troupe_state_part *parts = troupe_state_parts(trainer, ema->average, &count);
    for (size_t i = 0; i < count; i++)
        troupe_lerp(trainer, parts[i].state, parts[i].weights, weight);
    return TROUPE_OK;
}

static troupe_status swap(void *self, troupe_trainer *trainer)
{
    return troupe_swap_tensor_state(trainer, ((struct ema *)self)->average);
}

static troupe_status save_average(void *self, troupe_trainer *trainer)
{
    const struct ema *ema = self;
    return troupe_save_tensor_state(trainer, ema->average, ema->file);
}

static troupe_status save(void *self, troupe_trainer *trainer)
{
    const struct ema *ema = self;
    troupe_save_state(trainer, &ema->updates, sizeof ema->updates);
    return TROUPE_OK;
}

static troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    struct ema *ema = self;
    if (size != sizeof ema->updates)
        return troupe_fail(trainer, "its saved state has %zu bytes, and so is not its own", size);
    memcpy(&ema->updates, state, size);
    return TROUPE_OK;
}

TROUPE_CALLBACK("ema", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(on_after_optimizer_step, update), TROUPE_HOOK(on_validation_start, swap),
                TROUPE_HOOK(on_validation_end, swap), TROUPE_HOOK(on_train_end, save_average),
                TROUPE_HOOK(on_save_checkpoint, save), TROUPE_HOOK(on_load_checkpoint, load));
