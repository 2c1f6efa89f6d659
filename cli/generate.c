/* `troupe predict` for a model of tokens: continues a prompt. */
#include "base/random.h"
#include "base/scalar.h"
#include "cli/trained.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYTE_TOKENS = 256 };

struct sequence {
    int32_t *tokens;
    size_t count;
};

size_t index_of_highest(const float *values, size_t count)
{
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    return best;
}

/* The highest of the logits, each with Gumbel noise added, is a draw from their softmax. */
static int32_t sample_token(float *logits, size_t count, double temperature, uint64_t key)
{
    for (size_t i = 0; temperature > 0 && i < count; i++)
        logits[i] -= (float)(temperature * log(-log(random_uniform(key, i))));
    return (int32_t)index_of_highest(logits, count);
}

static enum status read_text(const struct trained *trained, const char *text, struct sequence *out,
                             struct error *err)
{
    size_t vocabulary = trained->workload.model.format.outputs;
    if (vocabulary > BYTE_TOKENS && !*trained->job->data->train[0]->text)
        return error_set(err, STATUS_INVALID,
                         "--prompt is for a model whose tokens are bytes, and this one has %zu; "
                         "give the tokenizer's numbers with --tokens",
                         vocabulary);

    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        if (*byte >= vocabulary)
            return error_set(err, STATUS_INVALID,
                             "--prompt has the byte %d, but the model has only %zu tokens", *byte,
                             vocabulary);
        *APPEND(out->tokens, out->count) = *byte;
    }
    return STATUS_OK;
}

static enum status read_numbers(const char *list, size_t vocabulary, struct sequence *out, struct error *err)
{
    char *copy = string_copy(list), *rest = copy;
    enum status status = STATUS_OK;
    for (const char *word; status == STATUS_OK && (word = strtok_r(rest, ", []\n", &rest));) {
        int64_t token = 0;
        status = argument_integer("--tokens", word, 0, (int64_t)vocabulary - 1, &token, err);
        *APPEND(out->tokens, out->count) = (int32_t)token;
    }
    free(copy);
    return status == STATUS_OK && out->count == 0 ? error_set(err, STATUS_INVALID, "--tokens needs a token")
                                                  : status;
}

static void print_token(int32_t token, bool is_byte, bool is_first)
{
    if (is_byte)
        putchar(token);
    else
        printf("%s%d", is_first ? "" : ",", token);
    fflush(stdout);
}

static enum status extend(struct trained *trained, struct sequence *sequence, int64_t length,
                          double temperature, bool of_bytes, struct error *err)
{
    for (size_t i = 0; i < sequence->count; i++)
        print_token(sequence->tokens[i], of_bytes, i == 0);

    for (int64_t i = 0; i < length && !ferror(stdout); i++) {
        troupe_matrix logits;
        enum status status =
            inference_continue(&trained->inference, sequence->tokens, sequence->count, &logits, err);
        if (status != STATUS_OK)
            return status;

        uint64_t key = random_key((uint64_t)trained->job->trainer->seed, RANDOM_SAMPLING, (uint64_t)i);
        int32_t token = sample_token(
            logits.data, of_bytes ? size_min(logits.columns, BYTE_TOKENS) : logits.columns, temperature, key);
        *APPEND(sequence->tokens, sequence->count) = token;
        print_token(token, of_bytes, false);
    }
    putchar('\n');
    return STATUS_OK;
}

enum status trained_continue(struct trained *trained, const struct arguments *arguments, struct error *err)
{
    const char *text = arguments->values[FLAG_PROMPT],
               *temperature_text = arguments->values[FLAG_TEMPERATURE];
    double temperature = 0;
    if (temperature_text &&
        !scalar_number(temperature_text, (struct bounds){.least = 0, .most = 1e6}, &temperature, err))
        return error_wrap(err, STATUS_INVALID, "--temperature");

    int64_t length = 200;
    struct sequence sequence = {0};
    enum status status =
        argument_integer("--length", arguments->values[FLAG_LENGTH], 0, 1 << 24, &length, err);
    if (status == STATUS_OK)
        status = text ? read_text(trained, text, &sequence, err)
                      : read_numbers(arguments->values[FLAG_TOKENS], trained->workload.model.format.outputs,
                                     &sequence, err);
    if (status == STATUS_OK)
        status = extend(trained, &sequence, length, temperature, text != NULL, err);
    free(sequence.tokens);
    return status;
}
