/* Answers the calls of <troupe/trainer.h>. */
#include "base/memory.h"
#include "rpc/job/outputs.h"
#include "worker/train/scaler.h"
#include "worker/train/trainer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_STATE_BYTES = 64 << 20 };

static struct trainer *trainer_of(troupe_trainer *handle)
{
    return CONTAINER_OF(handle, struct trainer, hooks.handle);
}

#define MISUSE(handle, ...) (call_result_fail(&trainer_of(handle)->hooks.call_result, __VA_ARGS__), false)

static troupe_status outcome(troupe_trainer *handle, enum status status, const struct error *err)
{
    return call_result_note(&trainer_of(handle)->hooks.call_result, status, err) ? TROUPE_OK : TROUPE_FAILED;
}

/* Reading */

static int get_rank(troupe_trainer *handle)
{
    return (int)trainer_of(handle)->station->rank;
}

static int get_world_size(troupe_trainer *handle)
{
    return (int)trainer_of(handle)->station->plan.world_size;
}

/* What fires between two epochs is about the earlier one. */
static int get_epoch(troupe_trainer *handle)
{
    const struct trainer *trainer = trainer_of(handle);
    const TrainerState *state = trainer->course->state;
    bool looks_back =
        trainer->hooks.hook == TROUPE_ID_on_save_checkpoint || trainer->hooks.hook == TROUPE_ID_on_log;
    if (looks_back && !state->is_epoch_open && state->step > 0)
        return (int)((state->step - 1) / trainer->station->plan.steps_per_epoch);
    return (int)state->epoch;
}

static int64_t get_step(troupe_trainer *handle)
{
    const struct trainer *trainer = trainer_of(handle);
    int hook = trainer->hooks.hook;
    bool is_within = (hook >= TROUPE_ID_on_train_batch_start && hook <= TROUPE_ID_on_train_batch_end) ||
                     (trainer->hooks.company == COMPANY_NONE && trainer->hooks.call > trainer->course->calls);
    return is_within ? trainer_step_number(trainer) : trainer->course->state->step;
}

static size_t get_samples(troupe_trainer *handle)
{
    const struct station *station = trainer_of(handle)->station;
    int64_t step = get_step(handle);
    if (step == 0)
        return 0;

    struct deal deal = {0};
    deal_batch(&deal, &station->plan, &station->plan.workload->train,
               (size_t)((step - 1) % station->plan.steps_per_epoch), station->rank);
    size_t samples = deal.samples;
    deal_free(&deal);
    return samples;
}

static bool get_metric(troupe_trainer *handle, const char *name, double *value)
{
    const Metric *metric = name ? course_metric(trainer_of(handle)->course, name) : NULL;
    if (metric && value)
        *value = metric->value;
    return metric != NULL;
}

static double get_loss(troupe_trainer *handle)
{
    const Metric *metric = course_metric(trainer_of(handle)->course, "loss");
    return metric ? metric->value : NAN;
}

static double get_learning_rate(troupe_trainer *handle)
{
    return course_rate(trainer_of(handle)->course, trainer_of(handle)->workload.job);
}

static uint64_t get_peak_memory(troupe_trainer *handle)
{
    struct device *device = trainer_of(handle)->device;
    return device->ops->peak_memory(device);
}

static const struct model *model_of(troupe_trainer *handle)
{
    return &trainer_of(handle)->workload.model;
}

static const char *get_tensor_name(troupe_trainer *handle, size_t index)
{
    return index < model_of(handle)->tensor_count ? model_of(handle)->tensors[index].name : NULL;
}

static size_t get_tensor_size(troupe_trainer *handle, const char *name)
{
    const struct tensor *tensor = model_find(model_of(handle), name);
    return tensor ? tensor->count : 0;
}

static const size_t *get_tensor_shape(troupe_trainer *handle, const char *name, size_t *dimensions)
{
    const struct tensor *tensor = model_find(model_of(handle), name);
    *dimensions = tensor ? tensor->rank : 0;
    return tensor ? tensor->shape : NULL;
}

static bool find_tensor(troupe_trainer *handle, const char *name, size_t count, size_t *index)
{
    const struct tensor *tensor = model_find(model_of(handle), name);
    if (!tensor)
        return MISUSE(handle, "the model has no parameter %s", phrase_quoted(name ? name : "").string);
    *index = (size_t)(tensor - model_of(handle)->tensors);
    return tensor->count == count || MISUSE(handle, "%s has %zu values, not %zu", name, tensor->count, count);
}

static troupe_status read_parameter(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    const struct station *station = trainer_of(handle)->station;
    struct error err;
    size_t tensor;
    if (!find_tensor(handle, name, count, &tensor))
        return TROUPE_FAILED;
    return outcome(handle, station_read(station, tensor, (struct range){0, count}, values, &err), &err);
}

/* Asking */

/* These hooks may fire on some workers only. */
static bool is_private(troupe_trainer *handle)
{
    int hook = trainer_of(handle)->hooks.hook;
    return hook == TROUPE_ID_on_log || hook == TROUPE_ID_on_save_checkpoint ||
           hook == TROUPE_ID_on_load_checkpoint;
}

/* NULL if there is nothing to do. */
static struct wish *add_wish(troupe_trainer *handle, const char *function, enum wish_kind kind, double value)
{
    struct hooks *hooks = &trainer_of(handle)->hooks;
    if (is_private(handle))
        call_result_fail(&hooks->call_result, "this hook may not call %s", function);
    if (is_private(handle) || hooks->company != COMPANY_ALL)
        return NULL;

    struct wish *wish = APPEND(hooks->wishes.items, hooks->wishes.count);
    *wish = (struct wish){kind, .call = hooks->call, .step = get_step(handle), .value = value};
    return wish;
}

static void log_metric(troupe_trainer *handle, const char *name, double value)
{
    size_t length = name ? strlen(name) : 0;
    if (length == 0 || length > WISH_MOST_NAME_BYTES) {
        call_result_fail(&trainer_of(handle)->hooks.call_result,
                         "troupe_log needs a name of 1 to %d bytes, not %s", WISH_MOST_NAME_BYTES,
                         phrase_quoted(name ? name : "").string);
        return;
    }

    struct wish *wish = add_wish(handle, "troupe_log", WISH_METRIC, value);
    if (wish)
        memcpy(wish->name, name, length + 1);
}

static void request_stop(troupe_trainer *handle)
{
    add_wish(handle, "troupe_request_stop", WISH_STOP, 0);
}

static void request_checkpoint(troupe_trainer *handle)
{
    struct hooks *hooks = &trainer_of(handle)->hooks;
    if (hooks->hook == TROUPE_ID_teardown && hooks->company == COMPANY_ALL)
        call_result_fail(&hooks->call_result, "this hook may not call troupe_request_checkpoint");
    else
        add_wish(handle, "troupe_request_checkpoint", WISH_CHECKPOINT, 0);
}

static void set_learning_rate(troupe_trainer *handle, double rate)
{
    struct hooks *hooks = &trainer_of(handle)->hooks;
    if (!(rate >= 0 && isfinite(rate))) {
        call_result_fail(&hooks->call_result,
                         "troupe_set_learning_rate needs a finite rate of at least 0, not %g", rate);
        return;
    }

    for (size_t i = 0; i < hooks->wishes.count; i++) /* within one call, the last word counts */
        if (hooks->wishes.items[i].kind == WISH_RATE && hooks->wishes.items[i].call == hooks->call)
            hooks->wishes.items[i].value = rate;
    add_wish(handle, "troupe_set_learning_rate", WISH_RATE, rate);
}

/* Together */

/* `doing` goes into what the ranks must agree on. */
static troupe_status run_together(troupe_trainer *handle, const char *doing, struct operation operation)
{
    struct trainer *trainer = trainer_of(handle);
    struct hooks *hooks = &trainer->hooks;
    if (is_private(handle) || hooks->company == COMPANY_NONE)
        call_result_fail(&hooks->call_result, "this hook may not call %s", doing);
    if (hooks->call_result.failed)
        return TROUPE_FAILED;
    if (hooks->company == COMPANY_CATCHING_UP)
        return TROUPE_OK;

    bool is_joinable = hooks->hook == TROUPE_ID_join_step || hooks->hook == TROUPE_ID_join_main;
    char purpose[256];
    snprintf(purpose, sizeof purpose, "%s of %s, hook %s", doing, hooks->plugin->title.string,
             is_joinable ? "join_step or join_main" : hooks->plugin->kind->hooks[hooks->hook].name);
    operation.is_on_host = true;
    operation.purpose = purpose;
    operation.occasion = hooks->call;

    struct error err;
    return outcome(handle, collective_run(trainer->station->group, &operation, &err), &err);
}

static troupe_status reduce_to_extreme(troupe_trainer *handle, double *values, size_t count, bool is_least)
{
    size_t world = (size_t)get_world_size(handle);
    double *all = memory_new(count * world, sizeof *all);
    for (size_t i = 0; i < count * world; i++)
        all[i] = values[i % count];

    troupe_status status =
        run_together(handle, is_least ? "troupe_all_reduce (min)" : "troupe_all_reduce (max)",
                     (struct operation){OPERATION_ALL_GATHER, ITEM_DOUBLE, all, .count = count});
    for (size_t i = 0; status == TROUPE_OK && i < count * world; i++)
        if (i < count || isnan(all[i]) ||
            (is_least ? all[i] < values[i % count] : all[i] > values[i % count]))
            values[i % count] = all[i];
    free(all);
    return status;
}

static troupe_status all_reduce(troupe_trainer *handle, double *values, size_t count,
                                troupe_reduction reduction)
{
    if (reduction < TROUPE_SUM || reduction > TROUPE_MAX)
        return troupe_fail(handle,
                           "troupe_all_reduce needs TROUPE_SUM, TROUPE_MEAN, TROUPE_MIN or TROUPE_MAX");
    if (reduction >= TROUPE_MIN)
        return reduce_to_extreme(handle, values, count, reduction == TROUPE_MIN);

    troupe_status status =
        run_together(handle, reduction == TROUPE_SUM ? "troupe_all_reduce (sum)" : "troupe_all_reduce (mean)",
                     (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, values, .count = count});
    bool divides =
        status == TROUPE_OK && reduction == TROUPE_MEAN && trainer_of(handle)->hooks.company == COMPANY_ALL;
    for (size_t i = 0; divides && i < count; i++)
        values[i] /= get_world_size(handle);
    return status;
}

static troupe_status broadcast(troupe_trainer *handle, void *bytes, size_t size, int root)
{
    if (root < 0 || root >= get_world_size(handle))
        return troupe_fail(handle, "troupe_broadcast from rank %d, of %d workers", root,
                           get_world_size(handle));
    return run_together(
        handle, "troupe_broadcast",
        (struct operation){OPERATION_BROADCAST, ITEM_BYTE, bytes, .count = size, .root = root});
}

static troupe_status barrier(troupe_trainer *handle)
{
    return run_together(handle, "troupe_barrier",
                        (struct operation){OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1});
}

/* Each worker gives its own part, and zeros for the rest. */
static troupe_status read_gradient(troupe_trainer *handle, const char *name, float *values, size_t count)
{
    const struct station *station = trainer_of(handle)->station;
    int hook = trainer_of(handle)->hooks.hook;
    size_t tensor;
    if (hook < TROUPE_ID_join_step || hook > TROUPE_ID_on_before_optimizer_step)
        return troupe_fail(handle, "this hook may not call troupe_read_gradient");
    if (!find_tensor(handle, name, count, &tensor))
        return TROUPE_FAILED;

    struct error err;
    struct range ours = layout_owned(&station->plan.layout, tensor, station->rank);
    memset(values, 0, count * sizeof *values);
    if (ours.count > 0)
        outcome(handle,
                station->device->ops->download(station->device, values + ours.first,
                                               gradients_summed(station->gradients, tensor, ours.first),
                                               ours.count * sizeof *values, &err),
                &err);

    for (size_t i = 0; i < ours.count; i++)
        values[ours.first + i] /= (float)scaler_value(trainer_of(handle)->course->state, &station->plan);

    char doing[96];
    snprintf(doing, sizeof doing, "troupe_read_gradient (%.64s)", name);
    return run_together(handle, doing,
                        (struct operation){OPERATION_ALL_REDUCE, ITEM_FLOAT, values, .count = count});
}

/* Keeping */

static void save_state(troupe_trainer *handle, const void *bytes, size_t size)
{
    struct hooks *hooks = &trainer_of(handle)->hooks;
    if (hooks->hook != TROUPE_ID_on_save_checkpoint)
        call_result_fail(&hooks->call_result, "troupe_save_state is for on_save_checkpoint");
    else if (size > MOST_STATE_BYTES - hooks->saved.length)
        call_result_fail(&hooks->call_result, "its state is over the limit of %s",
                         phrase_bytes(MOST_STATE_BYTES).string);
    else
        text_append(&hooks->saved, bytes, size);
}

static bool may_write(troupe_trainer *handle, const char *name)
{
    struct error err;
    return outcome(handle, output_check_name(name ? name : "", &err), &err) == TROUPE_OK;
}

static void send_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size,
                      bool is_appended)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){size, (uint8_t *)bytes};
    chunk.is_appended = is_appended;
    chunk.last = true;
    if (may_write(handle, name))
        actor_send_file(trainer_of(handle)->actor, &chunk);
}

static void write_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    send_file(handle, name, bytes, size, false);
}

static void append_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    send_file(handle, name, bytes, size, true);
}

static void save_weights(troupe_trainer *handle, const char *name)
{
    struct error err;
    if (may_write(handle, name))
        outcome(handle, weights_send(trainer_of(handle), name, &err), &err);
}

static void fail(troupe_call *call, const char *format, va_list arguments)
{
    call_result_vfail(&CONTAINER_OF(call, struct hooks, handle.call)->call_result, format, arguments);
}

void hooks_open(struct hooks *hooks)
{
    static const troupe_trainer_api api = {
        .rank = get_rank,
        .world_size = get_world_size,
        .epoch = get_epoch,
        .step = get_step,
        .loss = get_loss,
        .peak_memory = get_peak_memory,
        .log = log_metric,
        .request_stop = request_stop,
        .samples = get_samples,
        .metric = get_metric,
        .learning_rate = get_learning_rate,
        .tensor_name = get_tensor_name,
        .tensor_size = get_tensor_size,
        .tensor_shape = get_tensor_shape,
        .read_parameter = read_parameter,
        .set_learning_rate = set_learning_rate,
        .request_checkpoint = request_checkpoint,
        .all_reduce = all_reduce,
        .broadcast = broadcast,
        .barrier = barrier,
        .read_gradient = read_gradient,
        .save_state = save_state,
        .write_file = write_file,
        .append_file = append_file,
        .save_weights = save_weights,
    };
    wishes_free(&hooks->wishes);
    *hooks = (struct hooks){.handle = {{fail}, &api}};
}
