/* Copies this worker's part of a checkpoint, for the writer to store while training goes on. */
#include "rpc/proto/message.h"
#include "worker/train/trainer.h"

#include <stdlib.h>

/* The parts are those of the layout even at stage 0, so that all workers share the writing. */
static enum status copy_shard(const struct station *station, struct text *out, struct error *err)
{
    const struct model *model = &station->plan.workload->model;
    struct stored_tensor *parts = NULL;
    size_t count = 0;
    for (size_t array = 0; array < station->array_count; array++) {
        for (size_t tensor = 0; tensor < model->tensor_count; tensor++) {
            struct range ours = layout_owned(&station->plan.layout, tensor, station->rank);
            if (ours.count > 0)
                *APPEND(parts, count) = (struct stored_tensor){
                    .name = checkpoint_part_name(array, model->tensors[tensor].name, ours.first),
                    .rank = 1,
                    .shape = {ours.count},
                    .count = ours.count,
                    .data = (void *)station_at(station, plan_own_shard(&station->plan, station->rank), array,
                                               tensor, ours.first),
                };
        }
    }

    enum status status = STATUS_OK;
    safetensors_write_header(parts, count, out);
    for (size_t i = 0; i < count; i++) {
        size_t bytes = parts[i].count * sizeof(float);
        if (status == STATUS_OK)
            status = station->device->ops->download(station->device, text_extend(out, bytes), parts[i].data,
                                                    bytes, err);
        free(parts[i].name);
    }
    free(parts);
    return status;
}

enum status trainer_checkpoint(struct trainer *trainer, struct error *err)
{
    const struct station *station = trainer->station;
    struct writer *writer = &trainer->writer;
    TrainerState *state = trainer->course->state;
    profile_enter(&trainer->profile, PHASE_CHECKPOINT);
    writer_wait(writer);
    text_truncate(&writer->shard, 0);
    text_truncate(&writer->state, 0);

    enum status status = stamps_check(&trainer->workload.mapped_data, err);
    if (status == STATUS_OK)
        status = callbacks_save(trainer, err);
    if (status == STATUS_OK && station->rank == 0)
        message_pack(state, &writer->state);
    MESSAGE_CLEAR(state, callbacks);
    if (status == STATUS_OK)
        status = copy_shard(station, &writer->shard, err);
    profile_enter(&trainer->profile, PHASE_BETWEEN);
    if (status != STATUS_OK)
        return status;

    checkpoint_part__init(&writer->part);
    writer->part.step = trainer->course->checkpointed = state->step;
    writer->part.generation = station->generation;
    writer->part.parts = (uint32_t)station->plan.world_size;
    writer->rank = station->rank;
    writer_start(writer);
    return STATUS_OK;
}
