#include "tests/engine/own_loop.h"

#include "base/fault.h"
#include "rpc/proto/message.h"
#include "tests/engine/own_model.h"
#include "worker/zero/exchange.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The replicated state. */
struct history {
    int64_t step, checkpointed;
    double losses[OWN_STEPS], scores[OWN_STEPS];
};

struct own_loop {
    const JobSpec *job; /* may be NULL */
    struct elastic *engine;
    struct history history;
    float memory[OWN_PARAMETERS];
    struct tensor_entry entries[MODEL_TENSORS];
    struct tensor_state states[MODEL_TENSORS];
    struct block_array arrays[2]; /* of the block that was last asked for */
};

/* The loop */

static uint64_t digest_parameters(const struct own_loop *loop)
{
    float *tensors[MODEL_TENSORS];
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        tensors[i] = shard_store_parameter(&elastic_replica(loop->engine)->store, i, 0);
    return model_digest(tensors);
}

static enum status backward(struct gradients *gradients, uint64_t digest, int64_t step, size_t batch,
                            struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t tensor = MODEL_TENSORS; status == STATUS_OK && tensor-- > 0;) {
        float *gradient = NULL;
        bool accumulates = false;
        if (model_uses(tensor, step))
            status = gradients_acquire(gradients, tensor, &gradient, &accumulates, err);
        for (size_t i = 0; status == STATUS_OK && gradient && i < model_sizes[tensor]; i++)
            gradient[i] = (accumulates ? gradient[i] : 0) + model_gradient(digest, step, batch, tensor, i);
        if (status == STATUS_OK)
            status = gradients_release(gradients, tensor, err);
        if (tensor == MODEL_TENSORS / 2)
            FAULT_POINT("backward");
    }
    return status;
}

static enum status reduce_gradient(struct own_loop *loop, double *loss, struct error *err)
{
    const struct replica *replica = elastic_replica(loop->engine);
    const struct process_group *group = elastic_group(loop->engine);
    uint64_t digest = digest_parameters(loop);
    size_t rounds = divide_up(MODEL_BATCHES, group->world_size);
    enum status status = STATUS_OK;
    for (size_t round = 0; status == STATUS_OK && round < rounds; round++) {
        size_t batch = round * group->world_size + group->rank;
        gradients_begin_round(replica->gradients, round, rounds);
        if (batch < MODEL_BATCHES) {
            status = backward(replica->gradients, digest, loop->history.step + 1, batch, err);
            *loss += model_score(digest, batch);
        }
        FAULT_POINT("reduce");
        if (status == STATUS_OK)
            status = gradients_end_round(replica->gradients, err);
    }

    FAULT_POINT("mirror");
    return status == STATUS_OK ? gradients_send_to_holders(replica->gradients, &replica->store, group, err)
                               : status;
}

static void update_part(struct own_loop *loop, size_t shard, size_t tensor)
{
    const struct replica *replica = elastic_replica(loop->engine);
    const struct shard_store *store = &replica->store;
    struct range part = partition_part(&replica->partition, tensor, shard);
    if (part.count == 0 || !model_uses(tensor, loop->history.step + 1))
        return;

    float *weights = shard_store_at(store, shard, STATE_WEIGHTS, tensor, part.first);
    const float *gradient = shard_store_gradient(store, replica->gradients, shard, tensor, part.first);
    if (replica->partition.sharding->kind == STATE_IN_BLOCKS)
        update_whole_tensor(weights, gradient, part.count, &loop->states[tensor]);
    else
        update_elements(weights, gradient,
                        shard_store_at(store, shard, STATE_FIRST_MOMENT, tensor, part.first), part.count);
}

static void update(struct own_loop *loop)
{
    const struct shard_store *store = &elastic_replica(loop->engine)->store;
    for (size_t i = 0; i < store->shard_count; i++) {
        for (size_t tensor = 0; tensor < MODEL_TENSORS; tensor++)
            update_part(loop, store->shards[i].index, tensor);
        FAULT_POINT("update");
    }
}

static enum status gather(struct own_loop *loop, struct error *err)
{
    enum status status;
    do {
        FAULT_POINT(elastic_is_recovering(loop->engine) ? "stand-in" : "gather");
        status = elastic_gather(loop->engine, err);
        FAULT_POINT("gathered");
        status = elastic_vote(loop->engine, status, &(struct ballot){.operation = "the gather"}, err);
    } while (status == STATUS_RETRY);
    return status;
}

/* An operation between two boundaries, with a collective of the loop's own. */
static enum status evaluate(struct own_loop *loop, double *score, struct error *err)
{
    uint64_t digest = digest_parameters(loop);
    enum status status;
    do {
        const struct process_group *group = elastic_group(loop->engine);
        *score = 0;
        for (size_t item = group->rank; item < MODEL_ITEMS; item += group->world_size)
            *score += model_score(digest, item);

        FAULT_POINT("evaluate");
        struct operation sum = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, score, .count = 1, .is_on_host = true};
        status = collective_run(group->collective, &sum, err);
        status = elastic_vote(loop->engine, status, &(struct ballot){.operation = "the evaluation"}, err);
    } while (status == STATUS_RETRY);
    return status;
}

static enum status take_checkpoint(struct own_loop *loop, struct error *err)
{
    loop->history.checkpointed = loop->history.step;
    CallbackState saved = CALLBACK_STATE__INIT, *list = &saved;
    saved.state = (ProtobufCBinaryData){sizeof loop->history, (uint8_t *)&loop->history};
    TrainerState state = TRAINER_STATE__INIT;
    state.step = loop->history.step;
    state.callbacks = &list;
    state.n_callbacks = 1;
    return elastic_checkpoint(loop->engine, &state, &(struct state_files){0}, err);
}

/* From the boundary to the step's vote. */
static enum status agree_on_step(struct own_loop *loop, double *loss, struct error *err)
{
    const struct history *history = &loop->history;
    struct {
        struct stop_votes stops;
        double loss;
    } numbers = {0};
    struct ballot ballot = {"the step", (void *)&numbers, sizeof numbers / sizeof(double),
                            .stops = &numbers.stops};

    enum status status = STATUS_OK;
    if (history->step % OWN_CHECKPOINT_EVERY == 0 && history->step > history->checkpointed)
        status = take_checkpoint(loop, err);
    if (status == STATUS_OK)
        status = elastic_yield(loop->engine, err);
    FAULT_POINT("begin");
    if (status == STATUS_OK)
        status = reduce_gradient(loop, &numbers.loss, err);
    FAULT_POINT("ballot");
    status = elastic_vote(loop->engine, status, &ballot, err);
    *loss = numbers.loss;
    return status;
}

static enum status train(struct own_loop *loop, struct error *err)
{
    struct history *history = &loop->history;
    enum status status;
    while ((status = elastic_boundary(loop->engine, (uint64_t)history->step, err)) == STATUS_OK &&
           history->step < OWN_STEPS) {
        double loss, score;
        FAULT_STEP(history->step + 1);
        do
            status = agree_on_step(loop, &loss, err);
        while (status == STATUS_RETRY);
        if (status != STATUS_OK)
            return status;

        FAULT_POINT("voted");
        update(loop);
        status = gather(loop, err);
        if (status == STATUS_OK)
            status = evaluate(loop, &score, err);
        if (status != STATUS_OK)
            return status;

        history->losses[history->step] = loss;
        history->scores[history->step++] = score;
        FAULT_POINT("end");
    }
    return status;
}

/* Its state, as the engine reaches it */

static enum status save(void *context, struct text *out, struct state_files *files, struct error *err)
{
    (void)files, (void)err;
    text_append(out, &((struct own_loop *)context)->history, sizeof(struct history));
    return STATUS_OK;
}

static enum status load(void *context, const struct text *saved, struct state_files *files, struct error *err)
{
    (void)files, (void)err;
    assert(saved->length == sizeof(struct history));
    memcpy(&((struct own_loop *)context)->history, saved->data, saved->length);
    return STATUS_OK;
}

static void drop_block(void *context, size_t tensor)
{
    struct tensor_state *state = &((struct own_loop *)context)->states[tensor];
    free(state->momentum);
    *state = (struct tensor_state){0};
}

static void first_weights(void *context, size_t tensor, struct range elements, float *out)
{
    (void)context;
    for (size_t i = 0; i < elements.count; i++)
        out[i] = model_first_weight(tensor, elements.first + i);
}

static enum status reset(void *context, struct error *err)
{
    (void)err;
    ((struct own_loop *)context)->history = (struct history){0};
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        drop_block(context, i);
    return STATUS_OK;
}

static enum status restore(void *context, const struct process_group *group, const Members *members,
                           struct checkpoint *checkpoint, struct error *err)
{
    (void)members;
    const struct own_loop *loop = context;
    enum status status = loop->job ? checkpoint_choose(loop->job, checkpoint, &(bool){0}, err) : STATUS_OK;
    if (status != STATUS_OK)
        return status;

    for (size_t i = 0; !checkpoint->state && group->rank == 0 && i < MODEL_TENSORS; i++)
        first_weights(NULL, i, (struct range){0, model_sizes[i]}, loop->entries[i].data);
    if (!checkpoint->state)
        return STATUS_OK;
    ProtobufCBinaryData saved = checkpoint->state->callbacks[0]->state;
    return load(context, &(struct text){(char *)saved.data, .length = saved.len}, &checkpoint->files, err);
}

static void describe(void *context, GroupReady *ready)
{
    ready->step = ((struct own_loop *)context)->history.step;
}

static enum status get_block(void *context, size_t tensor, struct block *out, struct error *err)
{
    (void)err;
    struct own_loop *loop = context;
    const struct tensor_state *state = &loop->states[tensor];
    loop->arrays[0] =
        (struct block_array){"momentum", state->momentum, .bytes = model_sizes[tensor] * sizeof(float)};
    loop->arrays[1] =
        (struct block_array){"updates", &state->updates, sizeof state->updates, .is_on_host = true};
    *out = (struct block){{strlen(model_names[tensor]), (uint8_t *)model_names[tensor]},
                          loop->arrays,
                          state->momentum ? COUNT_OF(loop->arrays) : 0};
    return STATUS_OK;
}

static enum status put_block(void *context, size_t tensor, const struct block *block, struct error *err)
{
    if (block->description.len != strlen(model_names[tensor]) ||
        memcmp(block->description.data, model_names[tensor], block->description.len) != 0)
        return error_set(err, STATUS_FAILED, "%s was given another's block", model_names[tensor]);

    struct tensor_state *state = &((struct own_loop *)context)->states[tensor];
    drop_block(context, tensor);
    for (const struct block_array *array = block->arrays; array < block->arrays + block->array_count;
         array++) {
        if (strcmp(array->name, "momentum") == 0)
            state->momentum = memcpy(memory_new(array->bytes, 1), array->data, array->bytes);
        else
            memcpy(&state->updates, array->data, array->bytes);
    }
    return STATUS_OK;
}

/* A worker */

/* The parameters start as NaNs, so a worker that is not given them cannot pass for one that was. */
static void lay_out(struct own_loop *loop)
{
    size_t offset = 0;
    for (size_t i = 0; i < MODEL_TENSORS; offset += model_sizes[i++])
        loop->entries[i] = (struct tensor_entry){model_names[i], model_sizes[i], loop->memory + offset,
                                                 .bytes = model_sizes[i] * sizeof(float)};
    assert(offset == OWN_PARAMETERS);
    memset(loop->memory, 0xff, sizeof loop->memory);
}

static void collect(const struct own_loop *loop, struct own_outcome *out)
{
    const struct shard_store *store = &elastic_replica(loop->engine)->store;
    for (size_t i = 0; i < MODEL_TENSORS; i++) {
        const float *parameter =
            store->parameters ? shard_store_parameter(store, i, 0) : loop->entries[i].data;
        memcpy(out->result.parameters + ((float *)loop->entries[i].data - loop->memory), parameter,
               model_sizes[i] * sizeof(float));
        out->blocks += loop->states[i].momentum != NULL;
    }
    memcpy(out->result.losses, loop->history.losses, sizeof out->result.losses);
    memcpy(out->result.scores, loop->history.scores, sizeof out->result.scores);
    out->rank = store->rank;
}

static struct device *open_device(void)
{
    const struct device_ops *ops;
    struct device *device;
    struct error err;
    if (device_find("cpu", &ops, &err) != STATUS_OK ||
        ops->open(&(struct device_settings){1, 1, .precision = TROUPE_FLOAT32}, &device, &err) != STATUS_OK ||
        ops->reserve(device, DEVICE_CHUNK_BYTES, &err) != STATUS_OK)
        abort();
    return device;
}

enum status own_loop_train(const struct own_settings *settings, struct actor *actor, struct own_outcome *out)
{
    struct own_loop loop = {.job = settings->job};
    lay_out(&loop);
    struct sharding sharding = {{loop.entries, MODEL_TENSORS},
                                settings->kind,
                                .moments = settings->kind == STATE_IN_ARRAYS,
                                .zero_stage = settings->zero_stage,
                                .mirrors = settings->mirrors,
                                .precision = TROUPE_FLOAT32,
                                .is_exact = settings->is_exact,
                                .is_on_host = true};
    Fingerprint fingerprint = FINGERPRINT__INIT;
    struct elastic_client client = {&sharding,
                                    &fingerprint,
                                    .context = &loop,
                                    .save = save,
                                    .load = load,
                                    .reset = reset,
                                    .restore = restore,
                                    .first_weights = first_weights,
                                    .describe = describe,
                                    .blocks = {get_block, put_block, drop_block}};
    struct profile profile = {0};
    struct device *device = open_device();
    loop.engine = elastic_create(&(struct elastic_settings){actor, device, .profile = &profile}, &client);

    struct error err;
    enum status status;
    do {
        status = elastic_join(loop.engine, &err);
        if (status == STATUS_OK)
            status = train(&loop, &err);
    } while (status == STATUS_REJOIN && !settings->finish);
    if (status == STATUS_OK)
        collect(&loop, out);
    if (settings->finish)
        status = settings->finish(loop.engine, status, &err);
    else
        elastic_finish(loop.engine, status, &err);

    elastic_destroy(loop.engine);
    device->ops->close(device);
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        drop_block(&loop, i);
    return status;
}

/* One process */

static void step_alone(enum state_kind kind, float *const tensors[MODEL_TENSORS], struct tensor_state *states,
                       uint64_t digest, int64_t step)
{
    for (size_t tensor = 0; tensor < MODEL_TENSORS; tensor++) {
        float gradient[OWN_PARAMETERS] = {0};
        for (size_t batch = 0; batch < MODEL_BATCHES; batch++)
            for (size_t i = 0; i < model_sizes[tensor]; i++)
                gradient[i] += model_gradient(digest, step, batch, tensor, i);

        if (kind == STATE_IN_ARRAYS && !states[tensor].momentum)
            states[tensor].momentum = memory_new(model_sizes[tensor], sizeof(float));
        if (model_uses(tensor, step) && kind == STATE_IN_BLOCKS)
            update_whole_tensor(tensors[tensor], gradient, model_sizes[tensor], &states[tensor]);
        else if (model_uses(tensor, step))
            update_elements(tensors[tensor], gradient, states[tensor].momentum, model_sizes[tensor]);
    }
}

void own_loop_train_alone(enum state_kind kind, struct own_result *out)
{
    *out = (struct own_result){0};
    float *tensors[MODEL_TENSORS], *next = out->parameters;
    for (size_t i = 0; i < MODEL_TENSORS; next += model_sizes[i++])
        first_weights(NULL, i, (struct range){0, model_sizes[i]}, tensors[i] = next);

    struct tensor_state states[MODEL_TENSORS] = {0};
    for (int64_t step = 0; step < OWN_STEPS; step++) {
        uint64_t digest = model_digest(tensors);
        for (size_t batch = 0; batch < MODEL_BATCHES; batch++)
            out->losses[step] += model_score(digest, batch);
        step_alone(kind, tensors, states, digest, step + 1);
        for (size_t item = 0; item < MODEL_ITEMS; item++)
            out->scores[step] += model_score(model_digest(tensors), item);
    }
    for (size_t i = 0; i < MODEL_TENSORS; i++)
        free(states[i].momentum);
}
