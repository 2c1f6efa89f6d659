/* A source of samples from one sequence of tokens. A sample has a context's worth and one more, which is also
 * the next sample's first. */
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/job/job.h"
#include "worker/data/format/array.h"
#include "worker/data/format/magic.h"
#include "worker/data/source.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistr.h>

#define DEFAULT_DTYPE "uint16"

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
            tokens->path, index, format_number(token).string, tokens->vocabulary - 1);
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

/* The dtypes that a job file may give, as "uint16". */
static struct element element_of(const char *dtype)
{
    return (struct element){*dtype == 'u' ? ELEMENT_UNSIGNED : ELEMENT_SIGNED,
                            .size = strtoul(strstr(dtype, "int") + strlen("int"), NULL, 10) / 8};
}

enum { MAX_EXAMINED_PAIRS = 1 << 24 };

/* A token wider than uint16 has an upper half that is at most `small`, or all ones if it is negative. So
 * nearly all the pairs of bytes that are more than that stand at even places, or in the other byte order at
 * odd ones. */
static bool has_upper_halves(struct mapping file, uint16_t small)
{
    size_t large[2] = {0};
    for (size_t i = 0; i < size_min(file.size / sizeof(uint16_t), MAX_EXAMINED_PAIRS); i++) {
        uint16_t pair;
        memcpy(&pair, file.bytes + i * sizeof pair, sizeof pair);
        large[i % 2] += pair > small && pair != UINT16_MAX;
    }
    return file.size % 4 == 0 && size_max(large[0], large[1]) > 8 * size_min(large[0], large[1]) + 3;
}

/* The low bytes of large uint16 tokens take every value. Those of narrower ones are like the high bytes. */
static bool has_single_bytes(struct mapping file)
{
    enum { MIN_PAIRS = 32 };
    size_t pairs = size_min(file.size / 2, MAX_EXAMINED_PAIRS), above_a_byte = 0;
    unsigned char greatest[2] = {0};
    for (size_t i = 0; i < 2 * pairs; i++) {
        greatest[i % 2] = file.bytes[i] > greatest[i % 2] ? file.bytes[i] : greatest[i % 2];
        above_a_byte += i % 2 && file.bytes[i];
    }
    return pairs >= MIN_PAIRS && above_a_byte > pairs / 2 &&
           ((greatest[0] == greatest[1] && greatest[0] < UINT8_MAX) || !u8_check(file.bytes, file.size));
}

/* Why raw tokens seem not to be the uint16 that is the default, or NULL. */
static const char *explain_wrong_width(struct mapping file)
{
    enum { UPPER_HALF_OF_A_MILLION = 15 };
    if (has_upper_halves(file, 0) || has_upper_halves(file, UPPER_HALF_OF_A_MILLION))
        return "every other one is next to zero, as if the tokens were uint32 or int64";
    return has_single_bytes(file) ? "its bytes could all be text, or tokens of uint8" : NULL;
}

static enum status check_raw(struct mapping file, const SourceSpec *spec, const char *key, struct error *err)
{
    enum status status = magic_refuse(file, err);
    const char *dtype = *spec->dtype ? spec->dtype : DEFAULT_DTYPE, *reason;
    if (status == STATUS_OK && file.size % element_of(dtype).size != 0)
        return error_set(err, STATUS_INVALID,
                         "has %zu bytes, so it is not raw %s; set %s.dtype to what it is", file.size, dtype,
                         key);
    if (status == STATUS_OK && !*spec->dtype && (reason = explain_wrong_width(file)))
        return error_set(err, STATUS_INVALID, "is taken for raw %s, but %s; set %s.dtype to what it is",
                         dtype, reason, key);
    return status;
}

static bool is_raw(struct mapping file, const SourceSpec *spec)
{
    bool may_be_raw = *spec->dtype || fnmatch("*.bin?(.gz)", spec->tokens, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
    return may_be_raw && !header_is_npy(file) && !npz_detect(file) && !*spec->tokens_array;
}

/* This and the next take `file`. */
static enum status read_text(struct token_source *tokens, struct contents file, const SourceSpec *spec,
                             const char *key, struct error *err)
{
    enum status status = contents_decode(&file, spec->encoding, key, err);
    if (status == STATUS_INVALID && !*spec->encoding &&
        magic_refuse(file.view, &(struct error){0}) == STATUS_OK)
        error_advise(err, "to train on a file's bytes as they are, use {tokens: FILE, dtype: uint8}");
    if (status == STATUS_OK)
        status = contents_unify_line_ends(&file, err);
    tokens->array = array_over(file, element_of("uint8"), 1);
    return status;
}

static enum status read_tokens(struct token_source *tokens, struct contents file, const SourceSpec *spec,
                               const char *key, struct error *err)
{
    enum status status = contents_unpack(&file, err);
    if (status != STATUS_OK || is_raw(file.view, spec)) {
        tokens->array = array_over(file, element_of(*spec->dtype ? spec->dtype : DEFAULT_DTYPE), 1);
        return status == STATUS_OK ? check_raw(file.view, spec, key, err) : status;
    }

    struct npz_choice choice = {.name = spec->tokens_array, .role = "tokens", .source_key = key};
    bool is_array = array_detect(file.view);
    status = array_parse(file, choice, &tokens->array, err);
    if (status == STATUS_OK && *spec->dtype)
        return error_set(err, STATUS_INVALID, "has a header that gives its type, so leave %s.dtype out", key);
    if (!is_array)
        error_advise(err, "raw tokens need a name that ends in .bin, or a dtype");
    return status;
}

static enum status open_array(struct token_source *tokens, const SourceSpec *spec, const char *key,
                              struct error *err)
{
    struct contents file;
    enum status status = contents_map(tokens->path, &file, err);
    if (status != STATUS_OK)
        return status;

    status = (*spec->text ? read_text : read_tokens)(tokens, file, spec, key, err);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", tokens->path);
}

/* Reading checks each token too, so a large file is only scanned in part. */
static enum status scan(const struct token_source *tokens, size_t count, struct error *err)
{
    enum { MAX_SCANNED = 1 << 26 };
    enum status status = STATUS_OK;
    int32_t token;
    for (size_t i = 0; status == STATUS_OK && i < count && i < MAX_SCANNED; i++)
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
    enum status status = open_array(tokens, spec, key, &err);
    size_t count = tokens->array.rows * tokens->array.columns;
    if (status == STATUS_OK && request->format && request->scan)
        status = scan(tokens, count, &err);
    if (status != STATUS_OK) {
        job_source_report(request->diagnostics, key, *spec->text ? "text" : "tokens", &err);
        close_tokens(&tokens->source);
        return NULL;
    }

    if (!tokens->array.contents.is_copy)
        mapped_files_add(request->mapped, tokens->path);
    tokens->source = (struct source){count ? (count - 1) / tokens->context : 0, read_sample, prefetch_sample,
                                     digest_tokens, close_tokens};
    return &tokens->source;
}
