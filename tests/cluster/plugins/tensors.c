/* A callback that uses the calls about tensors as its `action` says, in `hook` where it has a choice. It also
 * keeps `ballast_mib` of state, which it checks whenever it gets that back. */
#include <troupe/callback.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum action {
    NOTHING,
    SHRINK,  /* multiplies the weights by 0.9, and then meets the others */
    DIFFER,  /* writes values that depend on the rank */
    ALONE,   /* writes on rank 0 only */
    AVERAGE, /* as the stock `ema` with a decay of 0.9, by reading, writing and saving state */
    SLICES,  /* on the CPU: compares the slices with what it reads */
    SUM,     /* keeps the sum of the weights as tensor state, and logs one element */
    SWAP_AND_READ,
    PARTS,
    LONG_NAME,
};

struct tensors {
    enum action action;
    const char *hook;
    float factor; /* of SHRINK */
    troupe_tensor_state sum;
    size_t count, ballast_count;
    float *scratch, *average, *backup; /* each for the whole model */
    uint32_t *ballast;
    int64_t updates;
};

static troupe_status create(void **self, troupe_options *options)
{
    static const char *const actions[] = {"nothing", "shrink",    "differ", "alone",
                                          "average", "slices",    "sum",    "swap_and_read",
                                          "parts",   "long_name", NULL};
    struct tensors *tensors = *self = calloc(1, sizeof *tensors);
    if (!tensors)
        return troupe_fail(options, "out of memory");
    tensors->action = (enum action)troupe_option_choice(options, "action", actions);
    tensors->factor = (float)troupe_option_number(options, "factor", 0.9, 0, 1);
    tensors->hook = troupe_option_text(options, "hook", "on_train_batch_end");
    tensors->ballast_count = (size_t)troupe_option_integer(options, "ballast_mib", 0, 0, 1 << 20) << 18;
    if (tensors->action >= SUM)
        tensors->sum = troupe_declare_tensor_state(options, "sum", TROUPE_FROM_ZEROS);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    struct tensors *tensors = self;
    free(tensors->scratch);
    free(tensors->ballast);
    free(tensors);
    return TROUPE_OK;
}

static troupe_status setup(void *self, troupe_trainer *trainer)
{
    struct tensors *tensors = self;
    const char *name;
    for (size_t i = 0; (name = troupe_tensor_name(trainer, i)); i++)
        tensors->count += troupe_tensor_size(trainer, name);
    tensors->scratch = calloc(3 * tensors->count + 1, sizeof(float));
    tensors->ballast = malloc(tensors->ballast_count * sizeof(uint32_t) + 1);
    if (!tensors->scratch || !tensors->ballast)
        return troupe_fail(trainer, "out of memory");

    tensors->average = tensors->scratch + tensors->count;
    tensors->backup = tensors->average + tensors->count;
    for (size_t i = 0; i < tensors->ballast_count; i++)
        tensors->ballast[i] = (uint32_t)i;
    return TROUPE_OK;
}

static troupe_status move_all(troupe_trainer *trainer, float *values, bool writes)
{
    const char *name;
    for (size_t i = 0; (name = troupe_tensor_name(trainer, i)); i++) {
        size_t count = troupe_tensor_size(trainer, name);
        if ((writes ? troupe_write_parameter(trainer, name, values, count)
                    : troupe_read_parameter(trainer, name, values, count)) != TROUPE_OK)
            return TROUPE_FAILED;
        values += count;
    }
    return TROUPE_OK;
}

static troupe_status scale(struct tensors *tensors, troupe_trainer *trainer, float factor)
{
    if (move_all(trainer, tensors->scratch, false) != TROUPE_OK)
        return TROUPE_FAILED;
    for (size_t i = 0; i < tensors->count; i++)
        tensors->scratch[i] *= factor;
    return move_all(trainer, tensors->scratch, true);
}

static troupe_status average(struct tensors *tensors, troupe_trainer *trainer)
{
    troupe_status status = move_all(trainer, tensors->scratch, false);
    for (size_t i = 0; i < tensors->count; i++) {
        float step = (float)(1 - 0.9) * (tensors->scratch[i] - tensors->average[i]);
        tensors->average[i] = tensors->updates == 0 ? tensors->scratch[i] : tensors->average[i] + step;
    }
    tensors->updates++;
    return status;
}

static bool is_part_of(troupe_slice slice, const float *whole)
{
    for (size_t i = 0; i < slice.count; i++)
        if (((const float *)slice.data)[i] / slice.scale != whole[slice.first + i])
            return false;
    return true;
}

/* Logs how many times over the workers have the gradient between them. */
static troupe_status compare_slices(struct tensors *tensors, troupe_trainer *trainer)
{
    const char *name;
    double held = 0;
    for (size_t i = 0; (name = troupe_tensor_name(trainer, i)); i++) {
        size_t count = troupe_tensor_size(trainer, name);
        troupe_slice parameter = troupe_parameter_slice(trainer, name),
                     gradient = troupe_gradient_slice(trainer, name);
        if (troupe_read_parameter(trainer, name, tensors->scratch, count) != TROUPE_OK ||
            troupe_read_gradient(trainer, name, tensors->backup, count) != TROUPE_OK)
            return TROUPE_FAILED;
        if (parameter.count != count || !is_part_of(parameter, tensors->scratch) ||
            !is_part_of(gradient, tensors->backup))
            return troupe_fail(trainer, "a slice of %s is wrong", name);
        held += (double)gradient.count;
    }

    troupe_status status = troupe_all_reduce(trainer, &held, 1, TROUPE_SUM);
    troupe_log(trainer, "copies", held / (double)tensors->count);
    troupe_log(trainer, "has_gpu", troupe_gpu_stream(trainer, &(void *){NULL}));
    return status;
}

static troupe_status log_sum(struct tensors *tensors, troupe_trainer *trainer)
{
    const char *name = troupe_tensor_name(trainer, 0);
    size_t count = troupe_tensor_size(trainer, name);
    if (troupe_read_tensor_state(trainer, tensors->sum, name, tensors->scratch, count) != TROUPE_OK ||
        troupe_read_parameter(trainer, name, tensors->backup, count) != TROUPE_OK)
        return TROUPE_FAILED;
    troupe_log(trainer, "sum", tensors->scratch[count - 1]);
    troupe_log(trainer, "weight", tensors->backup[count - 1]);
    return TROUPE_OK;
}

static troupe_status act(struct tensors *tensors, troupe_trainer *trainer, const char *hook)
{
    static char long_name[301];
    switch (strcmp(hook, tensors->hook) == 0 ? tensors->action : NOTHING) {
    case SHRINK:
        if (strcmp(hook, "on_train_end") == 0)
            troupe_request_checkpoint(trainer);
        return scale(tensors, trainer, tensors->factor) == TROUPE_OK ? troupe_barrier(trainer)
                                                                     : TROUPE_FAILED;
    case DIFFER:
        return scale(tensors, trainer, (float)troupe_rank(trainer));
    case ALONE:
        return troupe_rank(trainer) == 0 ? scale(tensors, trainer, 0.9F) : TROUPE_OK;
    case AVERAGE:
        return average(tensors, trainer);
    case SLICES:
        return compare_slices(tensors, trainer);
    case SUM:
        return log_sum(tensors, trainer);
    case SWAP_AND_READ:
        troupe_swap_tensor_state(trainer, tensors->sum);
        return move_all(trainer, tensors->scratch, false);
    case PARTS:
        troupe_state_parts(trainer, tensors->sum, &(size_t){0});
        break;
    case LONG_NAME:
        troupe_log(trainer, memset(long_name, 'n', sizeof long_name - 1), troupe_rank(trainer));
        break;
    case NOTHING:
        break;
    }
    return TROUPE_OK;
}

static troupe_status add_to_sum(void *self, troupe_trainer *trainer)
{
    struct tensors *tensors = self;
    size_t count = 0;
    const troupe_state_part *parts =
        tensors->action == SUM ? troupe_state_parts(trainer, tensors->sum, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < parts[i].weights.count; j++)
            parts[i].state[j] += ((const float *)parts[i].weights.data)[j];
    return act(tensors, trainer, "on_after_optimizer_step");
}

static troupe_status begin_validation(void *self, troupe_trainer *trainer)
{
    struct tensors *tensors = self;
    if (tensors->action != AVERAGE)
        return act(tensors, trainer, "on_validation_start");
    troupe_status status = move_all(trainer, tensors->backup, false);
    return status == TROUPE_OK ? move_all(trainer, tensors->average, true) : status;
}

static troupe_status end_validation(void *self, troupe_trainer *trainer)
{
    struct tensors *tensors = self;
    return tensors->action == AVERAGE ? move_all(trainer, tensors->backup, true) : TROUPE_OK;
}

static troupe_status save(void *self, troupe_trainer *trainer)
{
    const struct tensors *tensors = self;
    troupe_save_state(trainer, &tensors->updates, sizeof tensors->updates);
    troupe_save_state(trainer, tensors->ballast, tensors->ballast_count * sizeof(uint32_t));
    if (tensors->action == AVERAGE)
        troupe_save_state(trainer, tensors->average, 2 * tensors->count * sizeof(float));
    return TROUPE_OK;
}

static troupe_status load(void *self, troupe_trainer *trainer, const void *state, size_t size)
{
    struct tensors *tensors = self;
    const char *ballast = (const char *)state + sizeof tensors->updates;
    size_t ballast_bytes = tensors->ballast_count * sizeof(uint32_t);
    size_t rest = tensors->action == AVERAGE ? 2 * tensors->count * sizeof(float) : 0;
    if (size != sizeof tensors->updates + ballast_bytes + rest ||
        memcmp(ballast, tensors->ballast, ballast_bytes) != 0)
        return troupe_fail(trainer, "its state has come back changed, in %zu bytes", size);

    memcpy(&tensors->updates, state, sizeof tensors->updates);
    memcpy(tensors->average, ballast + ballast_bytes, rest);
    puts("loaded");
    fflush(stdout);
    return TROUPE_OK;
}

static troupe_status print_memory(void *self, troupe_trainer *trainer)
{
    if (((struct tensors *)self)->ballast_count > 0 && troupe_rank(trainer) == 0)
        troupe_log(trainer, "peak_mib", (double)troupe_peak_memory(trainer) / (1 << 20));
    return TROUPE_OK;
}

#define ACTING(hook) \
    static troupe_status act_##hook(void *self, troupe_trainer *trainer) \
    { \
        return act(self, trainer, #hook); \
    }
ACTING(on_train_start)
ACTING(on_train_epoch_start)
ACTING(on_train_batch_start)
ACTING(on_after_backward)
ACTING(on_before_optimizer_step)
ACTING(on_train_batch_end)
ACTING(on_validation_batch_start)
ACTING(on_train_epoch_end)
ACTING(on_train_end)
#define ACTS(hook) TROUPE_HOOK(hook, act_##hook)

TROUPE_CALLBACK("tensors", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(setup, setup), TROUPE_HOOK(on_after_optimizer_step, add_to_sum),
                TROUPE_HOOK(on_validation_start, begin_validation),
                TROUPE_HOOK(on_validation_end, end_validation), TROUPE_HOOK(on_save_checkpoint, save),
                TROUPE_HOOK(on_load_checkpoint, load), TROUPE_HOOK(on_fit_end, print_memory),
                ACTS(on_train_start), ACTS(on_train_epoch_start), ACTS(on_train_batch_start),
                ACTS(on_after_backward), ACTS(on_before_optimizer_step), ACTS(on_train_batch_end),
                ACTS(on_validation_batch_start), ACTS(on_train_epoch_end), ACTS(on_train_end));
