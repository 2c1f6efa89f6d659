/* `troupe predict`: each sample's class or values, as CSV or NPY. */
#include "cli/trained.h"
#include "worker/data/table/csv.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static void write_npy_header(const struct dataset *data, struct text *out)
{
    if (data->format.has_classes)
        header_write_npy("<i8", &data->samples, 1, out);
    else
        header_write_npy("<f4", (size_t[]){data->samples, data->format.outputs}, 2, out);
}

static void write_npy_row(const struct trained *trained, const float *outputs, struct text *out)
{
    const struct sample_format *format = &trained->data->format;
    if (format->has_classes)
        text_append(out, &(int64_t){(int64_t)index_of_highest(outputs, format->outputs)}, sizeof(int64_t));
    else
        text_append(out, outputs, format->outputs * sizeof *outputs);
}

static void write_csv_header(const struct dataset *data, struct text *out)
{
    if (data->format.has_classes || data->format.outputs == 1)
        text_printf(out, "prediction%s", data->format.has_classes ? ",probability" : "");
    else
        for (size_t i = 0; i < data->format.outputs; i++)
            text_printf(out, "%sprediction_%zu", i ? "," : "", i);
    text_printf(out, "\n");
}

static void write_csv_row(const struct trained *trained, const float *outputs, struct text *out)
{
    size_t count = trained->data->format.outputs;
    if (!trained->data->format.has_classes) {
        for (size_t i = 0; i < count; i++)
            text_printf(out, "%.9g%s", outputs[i], i + 1 < count ? "," : "\n");
        return;
    }

    size_t best = index_of_highest(outputs, count);
    double total = 0;
    for (size_t i = 0; i < count; i++)
        total += exp((double)outputs[i] - outputs[best]);

    const char *label = vocabulary_name(&trained->workload.schema.labels, (int32_t)best);
    csv_append_cell(out, label ? label : format_number((double)best).string);
    text_printf(out, ",%.6g\n", 1 / total);
}

static enum status write_predictions(struct trained *trained, const char *path, struct error *err)
{
    if (path && path_exists(path))
        return error_set(err, STATUS_INVALID, "%s exists, and troupe never overwrites; choose another --out",
                         path);

    bool is_npy = path && fnmatch("*.npy", path, FNM_CASEFOLD) == 0;
    struct text bytes = {0};
    (is_npy ? write_npy_header : write_csv_header)(trained->data, &bytes);

    enum status status = STATUS_OK;
    troupe_matrix outputs = {0};
    for (size_t at = 0; status == STATUS_OK && at < trained->data->samples; at += outputs.rows) {
        status = inference_predict(&trained->inference, trained->data, at, &outputs, err);
        for (size_t row = 0; status == STATUS_OK && row < outputs.rows; row++)
            (is_npy ? write_npy_row
                    : write_csv_row)(trained, (const float *)outputs.data + row * outputs.stride, &bytes);
    }

    if (status == STATUS_OK && path)
        status = file_create(path, bytes.data, bytes.length, false, err);
    else if (status == STATUS_OK)
        fwrite(bytes.data, 1, bytes.length, stdout);
    text_free(&bytes);
    return status;
}

static enum status check_flags(const char *const *given, bool is_sequence, struct error *err)
{
    bool has_one_prompt = !given[FLAG_PROMPT] != !given[FLAG_TOKENS];
    if (is_sequence && (!has_one_prompt || given[FLAG_INPUT] || given[FLAG_OUT]))
        return error_set(
            err, STATUS_INVALID,
            "this model continues a sequence: it takes either --prompt or --tokens, and prints the result");
    if (!is_sequence &&
        (given[FLAG_PROMPT] || given[FLAG_TOKENS] || given[FLAG_LENGTH] || given[FLAG_TEMPERATURE]))
        return error_set(
            err, STATUS_INVALID,
            "--prompt, --tokens, --length and --temperature are for a model of tokens; this one takes --input");
    return STATUS_OK;
}

static enum status predict(const struct arguments *arguments, struct error *err)
{
    struct trained trained;
    enum status status = trained_open(arguments, &trained, err);
    if (status == STATUS_OK)
        status = check_flags(arguments->values, trained.workload.model.format.is_sequence, err);
    if (status == STATUS_OK)
        status = trained.data ? write_predictions(&trained, arguments->values[FLAG_OUT], err)
                              : trained_continue(&trained, arguments, err);
    trained_close(&trained);
    return status;
}

const struct command command_predict = {
    .name = "predict",
    .usage = "JOB.yaml --weights FILE [--input FILE] [--out FILE] | [--prompt TEXT | --tokens LIST]",
    .summary = "uses a trained model on new inputs, or continues a prompt",
    .details =
        "Gives each sample's class and its probability, or its values, as CSV. An --out that ends in .npy gets\n"
        "an array of class numbers or values. A model of tokens prints the prompt and its continuation.\n"
        "A source's options apply to --input as in --set input.encoding=latin1.",
    .flags = TAKES(WEIGHTS) | TAKES(INPUT) | TAKES(OUT) | TAKES(PROMPT) | TAKES(TOKENS) | TAKES(LENGTH) |
             TAKES(TEMPERATURE) | TAKES(SET),
    .operand_count = 1,
    .run = predict,
};
