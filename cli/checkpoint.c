/* `troupe _checkpoint`: tells the Python package which checkpoint is the newest whole one, and its state. */
#include "worker/checkpoint/checkpoint.h"
#include "cli/command.h"

#include <jansson.h>
#include <stdio.h>

static json_t *in_hexadecimal(ProtobufCBinaryData bytes)
{
    struct text digits = {0};
    for (size_t i = 0; i < bytes.len; i++)
        text_printf(&digits, "%02x", bytes.data[i]);
    json_t *string = json_string(text_string(&digits));
    text_free(&digits);
    return string;
}

static json_t *describe_state(const TrainerState *state)
{
    json_t *steps = json_array(), *fingerprint = json_object(), *callbacks = json_array();
    for (size_t i = 0; i < state->n_tensor_steps; i++)
        json_array_append_new(steps, json_integer(state->tensor_steps[i]));
    for (size_t i = 0; i < state->n_fingerprint; i++)
        json_object_set_new(fingerprint, state->fingerprint[i]->name,
                            json_string(state->fingerprint[i]->value));
    for (size_t i = 0; i < state->n_callbacks; i++)
        json_array_append_new(callbacks, json_pack("[so]", state->callbacks[i]->name,
                                                   in_hexadecimal(state->callbacks[i]->state)));

    json_t *losses = json_array();
    for (size_t i = 0; i < state->n_epoch_losses; i++)
        json_array_append_new(losses, json_real(state->epoch_losses[i]));

    bool has_rate = state->rate_case == TRAINER_STATE__RATE_LEARNING_RATE;
    const LossScale *scale = state->loss_scale;
    return json_pack("{sI sb so so so so so* so*}", "step", (json_int_t)state->step, "is_epoch_open",
                     state->is_epoch_open, "tensor_steps", steps, "fingerprint", fingerprint, "callbacks",
                     callbacks, "epoch_losses", losses, "learning_rate",
                     has_rate ? json_real(state->learning_rate) : NULL, "loss_scale",
                     scale ? json_pack("[fI]", scale->value, (json_int_t)scale->streak) : NULL);
}

static enum status describe_checkpoint(const struct arguments *arguments, struct error *err)
{
    struct checkpoint checkpoint = {0};
    struct text passed_over = {0};
    enum status status = checkpoint_open_newest(arguments->operands[0], &checkpoint, &passed_over, err);
    if (status == STATUS_OK) {
        json_t *all = json_pack("{ss ss sb so}", "folder", checkpoint.folder, "passed_over",
                                text_string(&passed_over), "has_blocks",
                                checkpoint.manifest->format == CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_BLOCKS,
                                "state", describe_state(checkpoint.state));
        if (json_dumpf(all, stdout, 0) != 0)
            status = error_set(err, STATUS_FAILED, "describe %s", checkpoint.folder);
        json_decref(all);
    }
    text_free(&passed_over);
    checkpoint_close(&checkpoint);
    return status;
}

const struct command command_checkpoint = {.name = "_checkpoint",
                                           .usage = "PATH",
                                           .details = INTERNAL_DETAILS,
                                           .operand_count = 1,
                                           .run = describe_checkpoint};
