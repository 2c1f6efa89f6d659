/* Answers the calls of <troupe/trainer.h> that ask where the job stands, and puts the whole table together.
 */
#include "worker/callbacks/hook_call.h"
#include "worker/data/assignment.h"
#include "worker/optim/schedule.h"

#include <math.h>
#include <stdlib.h>

static const struct training_view *view_of(troupe_trainer *handle)
{
    return hook_call_of(handle)->view;
}

/* The position */

static int get_rank(troupe_trainer *handle)
{
    return (int)elastic_group(view_of(handle)->engine)->rank;
}

static int get_world_size(troupe_trainer *handle)
{
    return (int)elastic_group(view_of(handle)->engine)->world_size;
}

static struct batching batching_of(troupe_trainer *handle)
{
    return workload_batching(view_of(handle)->workload, (size_t)get_world_size(handle));
}

/* What fires between two epochs is about the earlier one. */
static int get_epoch(troupe_trainer *handle)
{
    const TrainerState *state = view_of(handle)->run->state;
    int hook = hook_call_of(handle)->hook;
    bool looks_back = hook == TROUPE_ID_on_save_checkpoint || hook == TROUPE_ID_on_log;
    if (looks_back && !state->is_epoch_open && state->step > 0)
        return (int)((state->step - 1) / batching_of(handle).steps_per_epoch);
    return (int)state->epoch;
}

static int64_t get_step(troupe_trainer *handle)
{
    const struct hook_call *call = hook_call_of(handle);
    const RunState *run = call->view->run;
    bool is_within_step =
        (call->hook >= TROUPE_ID_on_train_batch_start && call->hook <= TROUPE_ID_on_train_batch_end) ||
        (call->scope == SCOPE_NONE && call->number > run->calls);
    return run->state->step + (is_within_step && run->stage == STAGE_STEP);
}

static size_t get_samples(troupe_trainer *handle)
{
    int64_t step = get_step(handle);
    if (step == 0)
        return 0;

    struct batching batching = batching_of(handle);
    struct assignment assignment = {0};
    assignment_make(&assignment, &batching, batching.train, (size_t)((step - 1) % batching.steps_per_epoch),
                    (size_t)get_rank(handle));
    size_t samples = assignment.samples;
    assignment_free(&assignment);
    return samples;
}

/* Metrics */

static bool get_metric(troupe_trainer *handle, const char *name, double *value)
{
    const Metric *metric = name ? run_state_metric(view_of(handle)->run, name) : NULL;
    if (metric && value)
        *value = metric->value;
    return metric != NULL;
}

static double get_loss(troupe_trainer *handle)
{
    double loss = NAN;
    get_metric(handle, "loss", &loss);
    return loss;
}

static double get_learning_rate(troupe_trainer *handle)
{
    return schedule_base_rate(view_of(handle)->workload->job, view_of(handle)->run->state);
}

static uint64_t get_peak_memory(troupe_trainer *handle)
{
    struct device *device = view_of(handle)->device;
    return device->ops->peak_memory(device);
}

/* The table */

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct hook_call, handle.call)->result, format, arguments);
}

void hook_call_init(struct hook_call *call, const struct training_view *view)
{
    static troupe_trainer_api api = {
        .rank = get_rank,
        .world_size = get_world_size,
        .epoch = get_epoch,
        .step = get_step,
        .samples = get_samples,
        .metric = get_metric,
        .loss = get_loss,
        .learning_rate = get_learning_rate,
        .peak_memory = get_peak_memory,
    };
    trainer_api_add_requests(&api);
    trainer_api_add_collectives(&api);
    trainer_api_add_files(&api);
    trainer_api_add_tensors(&api);
    *call = (struct hook_call){.handle = {{fail}, &api}, .view = view};
}

void hook_call_end(struct hook_call *call)
{
    call->norms.are_known = false;
    for (struct state_parts *parts = call->parts; parts < call->parts + COUNT_OF(call->parts); parts++) {
        free(parts->items);
        *parts = (struct state_parts){0};
    }
}

void hook_call_free(struct hook_call *call)
{
    requests_free(&call->requests);
    weight_changes_free(&call->changes);
    state_files_close(&call->files);
    gradient_norms_free(&call->norms);
}
