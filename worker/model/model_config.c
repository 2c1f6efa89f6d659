#include "worker/model/model_config.h"

#include "base/memory.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/json.h"
#include "worker/model/pretrained.h"

#include <fnmatch.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

/* Fields of transformers' that are not simply compared, and kept if the model lacks them. */
enum treatment {
    COMPARED,
    KEPT,     /* theirs, whatever the model has */
    REPLACED, /* by the model's, or dropped */
    REFUSED,
};

static const struct rule {
    const char *glob;
    enum treatment treatment;
    const char *synonym; /* the field to compare it with; it is then dropped */
} rules[] = {
    {"*_token_id", KEPT, NULL},

    /* These describe the stored files. */
    {"@(architectures|?(torch_)dtype|transformers_version|_name_or_path)", REPLACED, NULL},
    /* A context may be cut short, and shapes show one that is too long. */
    {"@(n_positions|n_ctx|max_position_embeddings)", REPLACED, NULL},
    /* Dropout is a way of training, and no part of what the weights compute. */
    {"*_pdrop", REPLACED, NULL},

    {"hidden_size", COMPARED, "n_embd"},
    {"num_attention_heads", COMPARED, "n_head"},
    {"num_hidden_layers", COMPARED, "n_layer"},

    /* The weights need code that is not transformers' own, or are in another file. */
    {"@(auto_map|quantization_config|transformers_weights)", REFUSED, NULL},
};

static struct rule rule_for(const char *field, const json_t *ours)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (fnmatch(rules[i].glob, field, FNM_EXTMATCH) == 0 &&
            (!rules[i].synonym || json_object_get(ours, rules[i].synonym)))
            return rules[i];
    return (struct rule){field, COMPARED, NULL};
}

/* transformers has several names for GELU with the tanh approximation. */
static bool is_tanh_gelu(const json_t *value)
{
    return json_is_string(value) && fnmatch("gelu_@(new|fast|accurate|pytorch_tanh|python_tanh)",
                                            json_string_value(value), FNM_EXTMATCH) == 0;
}

static bool agree(const json_t *a, const json_t *b)
{
    if (json_is_number(a) && json_is_number(b))
        return (float)json_number_value(a) == (float)json_number_value(b);
    return json_equal(a, b) || (is_tanh_gelu(a) && is_tanh_gelu(b));
}

static void report_field(const char *where, const char *field, const json_t *theirs, const json_t *ours,
                         struct diagnostics *diagnostics)
{
    const size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(9);
    char *there = json_dumps(theirs, flags), *here = ours ? json_dumps(ours, flags) : NULL;
    diagnostics_add(
        diagnostics, "model.weights",
        "%s has %s %.80s, and this model has %.80s; give the model the options that match, or if it has "
        "none for that, train these weights with PyTorch",
        where, field, there, here ? here : "none");
    free(there);
    free(here);
}

/* A file that is not transformers' may say anything, so only its whole numbers are taken for the model's. */
static void compare(const json_t *ours, json_t *theirs, const char *where, struct diagnostics *diagnostics)
{
    bool is_transformers = json_object_get(ours, "model_type");
    for (void *at = json_object_iter(theirs); at; at = json_object_iter_next(theirs, at)) {
        const char *field = json_object_iter_key(at);
        struct rule rule = rule_for(field, ours);
        const json_t *there = json_object_iter_value(at);
        const json_t *here = json_object_get(ours, rule.synonym ? rule.synonym : field);
        bool counts =
            is_transformers ? !json_is_null(there) : json_is_integer(here) && json_is_integer(there);
        if (counts &&
            (rule.treatment == REFUSED ? !here : rule.treatment == COMPARED && here && !agree(here, there)))
            report_field(where, field, there, here, diagnostics);
    }
}

static void merge(struct model_file *file, json_t *ours, json_t *theirs)
{
    for (void *at = json_object_iter(theirs); at; at = json_object_iter_next(theirs, at)) {
        const char *field = json_object_iter_key(at);
        struct rule rule = rule_for(field, ours);
        if (rule.treatment == KEPT ||
            (rule.treatment == COMPARED && !rule.synonym && !json_object_get(ours, field)))
            json_object_set(ours, field, json_object_iter_value(at));
    }

    char *text = memory_require(json_dumps(ours, JSON_INDENT(2) | JSON_REAL_PRECISION(15)));
    free(file->text);
    file->text = string_format("%s\n", text);
    free(text);
}

/* Returns whether it is transformers' configuration, on both sides. */
static bool adopt_file(struct model_file *file, const struct model_folder *weights,
                       struct diagnostics *diagnostics)
{
    struct error err;
    char *path = model_folder_sibling(weights, file->name);
    json_t *ours = json_loads(file->text, 0, NULL), *theirs = NULL;
    if (json_is_object(ours) && path_exists(path) && json_read_file(path, &theirs, &err) != STATUS_OK)
        diagnostics_add(diagnostics, "model.weights",
                        "%s; correct it, or remove it if it is not about these weights", err.message);

    compare(ours, theirs, path, diagnostics);
    bool is_transformers = json_object_get(ours, "model_type") && json_object_get(theirs, "model_type");
    if (is_transformers)
        merge(file, ours, theirs);
    json_decref(ours);
    json_decref(theirs);
    free(path);
    return is_transformers;
}

static void compare_embedded(const struct model *model, const struct model_folder *weights,
                             struct diagnostics *diagnostics)
{
    const char *embedded = model_folder_metadata(weights, METADATA_CONFIG);
    if (!embedded || !model->config || diagnostics_cover(diagnostics, "model.weights"))
        return;

    json_t *ours = json_loads(model->config, 0, NULL), *theirs = json_loads(embedded, 0, NULL);
    compare(ours, theirs, weights->path, diagnostics);
    json_decref(ours);
    json_decref(theirs);
}

/* It overrides the token ids of config.json, and has the settings for sampling. */
static void keep_generation_config(struct model *model, const struct model_folder *weights,
                                   struct diagnostics *diagnostics)
{
    enum { MAX_BYTES = 1 << 20 };
    struct error err;
    struct text text = {0};
    char *path = model_folder_sibling(weights, OUTPUT_GENERATION_CONFIG);
    if (path_exists(path) && file_read(path, MAX_BYTES, &text, &err) != STATUS_OK)
        diagnostics_add(diagnostics, "model.weights", "%s", err.message);
    if (text.data)
        *APPEND(model->files, model->file_count) =
            (struct model_file){string_copy(OUTPUT_GENERATION_CONFIG), text.data};
    free(path);
}

void model_config_adopt(struct model *model, const struct model_folder *weights,
                        struct diagnostics *diagnostics)
{
    bool is_transformers = false;
    for (size_t i = 0; i < model->file_count; i++)
        is_transformers |= adopt_file(&model->files[i], weights, diagnostics);
    compare_embedded(model, weights, diagnostics);
    if (is_transformers)
        keep_generation_config(model, weights, diagnostics);
}
