/* `troupe evaluate`. */
#include "cli/trained.h"

#include <math.h>
#include <stdio.h>

static enum status print_score(const struct trained *trained, struct score score, struct error *err)
{
    if (!isfinite(score.loss))
        return error_set(err, STATUS_FAILED, "the loss is not finite");
    if (trained->data == &trained->workload.train)
        fprintf(stderr, "The job has no data.val, so this is over data.train\n");

    printf("{\"val_loss\": %s", format_number(score.loss).string);
    if (trained->data->format.has_classes)
        printf(", \"val_accuracy\": %s", format_number(score.correct).string);
    printf(", \"samples\": %zu}\n", trained->data->samples);
    return STATUS_OK;
}

static enum status evaluate(const struct arguments *arguments, struct error *err)
{
    struct trained trained;
    struct score score;
    enum status status = trained_open(arguments, &trained, err);
    if (status == STATUS_OK)
        status = inference_score(&trained.inference, trained.data, &score, err);
    if (status == STATUS_OK)
        status = print_score(&trained, score, err);
    trained_close(&trained);
    return status;
}

const struct command command_evaluate = {
    .name = "evaluate",
    .usage = "JOB.yaml --weights FILE [--set KEY=VALUE]...",
    .summary = "prints a trained model's loss and accuracy",
    .details =
        "Prints the mean loss and the accuracy over data.val, or without that over data.train, as one line of\n"
        "JSON. It computes in fp32, on a GPU if there is one.",
    .flags = TAKES(WEIGHTS) | TAKES(SET),
    .operand_count = 1,
    .run = evaluate,
};
