/* One run of tokens, cut into samples of a context and one more, which overlap by that one. */
#include "base/memory.h"
#include "rpc/job/job.h"
#include "worker/data/array.h"
#include "worker/data/source.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct token_source {
    struct source source;
    struct array array;
    const char *path;
    size_t context, vocabulary;
};

static enum status read_token(const struct token_source *tokens, size_t index, int32_t *out,
                              struct error *err)
{
    double token = array_at(&tokens->array, index / tokens->array.columns, index % tokens->array.columns);
    if (!(token >= 0 && token < (double)tokens->vocabulary) || token != floor(token))
        return error_set(
            err, STATUS_INVALID,
            "%s: token %zu is %s, out of range: the model's vocabulary is the whole numbers 0 to %zu",
            tokens->path, index, phrase_number(token).string, tokens->vocabulary - 1);
    *out = (int32_t)token;
    return STATUS_OK;
}

static enum status read_sample(const struct source *source, size_t index, void *inputs, void *target,
                               struct error *err)
{
    const struct token_source *tokens = (const struct token_source *)source;
    size_t first = index * tokens->context;
    enum status status = read_token(tokens, first, inputs, err);
    for (size_t i = 0; status == STATUS_OK && i < tokens->context; i++)
        status = read_token(tokens, first + 1 + i, (int32_t *)target + i, err);
    memcpy((int32_t *)inputs + 1, target, (tokens->context - 1) * sizeof(int32_t));
    return status;
}

static void prefetch_sample(const struct source *source, size_t index)
{
    const struct token_source *tokens = (const struct token_source *)source;
    array_prefetch_row(&tokens->array, index * tokens->context / tokens->array.columns);
}

static uint64_t digest_tokens(const struct source *source, enum digest_part part)
{
    return array_digest(&((const struct token_source *)source)->array, part, 0);
}

static void close_tokens(struct source *source)
{
    array_close(&((struct token_source *)source)->array);
    free(source);
}

static enum status open_array(const SourceSpec *spec, struct array *out, struct error *err)
{
    const char *path = job_source_path(spec);
    if (*spec->tokens && fnmatch("*.bin", path, FNM_CASEFOLD) != 0)
        return array_open(path, out, err);

    struct mapping file;
    enum status status = file_map(path, &file, err);
    if (status != STATUS_OK)
        return status;

    *out = array_over(file, (struct element){ELEMENT_UNSIGNED, .size = *spec->text ? 1 : 2}, 1);
    if (*spec->tokens && file.size >= 6 && memcmp(file.bytes, "\x93NUMPY", 6) == 0)
        return error_set(err, STATUS_INVALID,
                         "%s is an NPY file, and a name that ends in .bin stands for raw uint16", path);
    if (*spec->tokens && file.size % 2)
        return error_set(err, STATUS_INVALID, "%s has an odd number of bytes, so it is not raw uint16", path);
    return STATUS_OK;
}

/* Reading checks each token too, so a large file is only looked into. */
static enum status scan(const struct token_source *tokens, size_t count, struct error *err)
{
    enum { MOST_SCANNED = 1 << 26 };
    enum status status = STATUS_OK;
    int32_t token;
    for (size_t i = 0; status == STATUS_OK && i < count && i < MOST_SCANNED; i++)
        status = read_token(tokens, i, &token, err);
    return status;
}

struct source *source_open_tokens(const SourceSpec *spec, const char *key,
                                  const struct source_request *request)
{
    struct token_source *tokens = memory_new(1, sizeof *tokens);
    tokens->path = job_source_path(spec);
    tokens->context = request->format ? request->format->inputs : 1;
    tokens->vocabulary = request->format ? request->format->outputs : 0;

    struct error err;
    enum status status = open_array(spec, &tokens->array, &err);
    size_t count = tokens->array.rows * tokens->array.columns;
    if (status == STATUS_OK && request->format && request->scan)
        status = scan(tokens, count, &err);
    if (status != STATUS_OK) {
        source_blame(request, key, *spec->text ? "text" : "tokens", &err);
        close_tokens(&tokens->source);
        return NULL;
    }

    if (!tokens->array.is_unpacked)
        stamps_add(request->mapped, tokens->path);
    tokens->source = (struct source){count ? (count - 1) / tokens->context : 0, read_sample, prefetch_sample,
                                     digest_tokens, close_tokens};
    return &tokens->source;
}
