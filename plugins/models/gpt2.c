/* The stock `gpt2` model, with the names, shapes and arithmetic of transformers' GPT2LMHeadModel, and no
 * dropout. */
#include <troupe/model.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PREFIX "transformer."

enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 16, MAX_TOKENS = 1 << 24, EXPANSION = 4, END_OF_TEXT = 50256 };

static const double deviation = 0.02;

/* What a block's backward needs of its forward, beside its input. */
struct activations {
    troupe_buffer normed, qkv, attended, statistics, middle, normed_middle, expanded, activated;
};

struct block {
    troupe_layer norm_1, qkv, attention_out, norm_2, expand, contract;
    struct activations kept;
};

struct gpt {
    size_t layers, heads, width, context, vocab;
    bool recomputes; /* all blocks then share one set of activations */

    troupe_tensor tokens, positions;
    struct block blocks[MAX_LAYERS];
    troupe_layer final_norm;
    troupe_buffer stream[MAX_LAYERS + 1]; /* the residual stream, as each block finds it */
    troupe_buffer normed, logits;
    troupe_buffer stream_grad, hidden_grad, qkv_grad, wide_grad;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct gpt *gpt = *self = calloc(1, sizeof *gpt);
    if (!gpt)
        return troupe_fail(options, "out of memory");

    gpt->layers = (size_t)troupe_option_integer(options, "layers", 12, 1, MAX_LAYERS);
    gpt->heads = (size_t)troupe_option_integer(options, "heads", 12, 1, MAX_WIDTH);
    gpt->width = (size_t)troupe_option_integer(options, "width", 768, 1, MAX_WIDTH);
    gpt->context = (size_t)troupe_option_integer(options, "context", 1024, 1, MAX_TOKENS);
    gpt->vocab = (size_t)troupe_option_integer(options, "vocab", END_OF_TEXT + 1, 2, MAX_TOKENS);
    gpt->recomputes = troupe_option_boolean(options, "recompute", false);
    return gpt->width % gpt->heads == 0 ? TROUPE_OK
                                        : troupe_option_refuse(options, "heads", "must divide the width");
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

/* Declaring */

/* A vector has no `rows`. Published files have the names with and without their prefix. */
static troupe_tensor declare_tensor(troupe_blueprint *blueprint, const char *owner, const char *part,
                                    size_t rows, size_t columns, double scale)
{
    char name[96];
    snprintf(name, sizeof name, PREFIX "%s.%s", owner, part);
    const size_t shape[] = {rows, columns};
    troupe_tensor tensor = troupe_declare_parameter(blueprint, name, shape + !rows, rows ? 2 : 1,
                                                    rows ? TROUPE_NORMAL : TROUPE_CONSTANT, scale);
    troupe_declare_alias(blueprint, tensor, name + sizeof PREFIX - 1);
    return tensor;
}

/* With no `in`, a layer norm. */
static troupe_layer declare_layer(troupe_blueprint *blueprint, const char *block, const char *name, size_t in,
                                  size_t out, double scale)
{
    char owner[64];
    snprintf(owner, sizeof owner, "%s%s", block, name);
    troupe_tensor weight = declare_tensor(blueprint, owner, "weight", in, out, scale);
    return (troupe_layer){weight, declare_tensor(blueprint, owner, "bias", 0, out, 0)};
}

/* The residual stream stays fp32, as it does under PyTorch's autocast. */
static struct activations declare_activations(const struct gpt *gpt, troupe_blueprint *blueprint)
{
    return (struct activations){
        .normed = troupe_declare_narrow_buffer(blueprint, gpt->width),
        .qkv = troupe_declare_narrow_buffer(blueprint, 3 * gpt->width),
        .attended = troupe_declare_narrow_buffer(blueprint, gpt->width),
        .statistics = troupe_declare_buffer(blueprint, gpt->heads),
        .middle = troupe_declare_buffer(blueprint, gpt->width),
        .normed_middle = troupe_declare_narrow_buffer(blueprint, gpt->width),
        .expanded = troupe_declare_narrow_buffer(blueprint, EXPANSION * gpt->width),
        .activated = troupe_declare_narrow_buffer(blueprint, EXPANSION * gpt->width),
    };
}

static void declare_block(struct gpt *gpt, troupe_blueprint *blueprint, size_t index)
{
    struct block *block = &gpt->blocks[index];
    size_t width = gpt->width;
    double residual_deviation = deviation / sqrt(2 * (double)gpt->layers);
    char name[32];
    snprintf(name, sizeof name, "h.%zu.", index);

    troupe_declare_block(blueprint);
    block->norm_1 = declare_layer(blueprint, name, "ln_1", 0, width, 1);
    block->qkv = declare_layer(blueprint, name, "attn.c_attn", width, 3 * width, deviation);
    block->attention_out = declare_layer(blueprint, name, "attn.c_proj", width, width, residual_deviation);
    block->norm_2 = declare_layer(blueprint, name, "ln_2", 0, width, 1);
    block->expand = declare_layer(blueprint, name, "mlp.c_fc", width, EXPANSION * width, deviation);
    block->contract =
        declare_layer(blueprint, name, "mlp.c_proj", EXPANSION * width, width, residual_deviation);
    block->kept = gpt->recomputes && index > 0 ? gpt->blocks[0].kept : declare_activations(gpt, blueprint);
}

/* Has every field that changes what transformers computes. Weights that come with
 * other values are refused. */
static void declare_configuration(const struct gpt *gpt, troupe_blueprint *blueprint)
{
    char json[1024];
    const char *end = gpt->vocab > END_OF_TEXT ? "50256" : "null";
    snprintf(
        json, sizeof json,
        "{\"model_type\": \"gpt2\", \"architectures\": [\"GPT2LMHeadModel\"],\n"
        " \"n_layer\": %zu, \"n_head\": %zu, \"n_embd\": %zu, \"n_positions\": %zu, \"vocab_size\": %zu,\n"
        " \"activation_function\": \"gelu_new\", \"layer_norm_epsilon\": 1e-05, \"tie_word_embeddings\": true,\n"
        " \"scale_attn_weights\": true, \"scale_attn_by_inverse_layer_idx\": false, \"add_cross_attention\": false,\n"
        " \"is_causal\": true, \"pruned_heads\": {}, \"n_inner\": %zu,\n"
        " \"attn_pdrop\": 0.0, \"embd_pdrop\": 0.0, \"resid_pdrop\": 0.0, \"bos_token_id\": %s, "
        "\"eos_token_id\": %s}\n",
        gpt->layers, gpt->heads, gpt->width, gpt->context, gpt->vocab, EXPANSION * gpt->width, end, end);
    troupe_declare_file(blueprint, "config.json", json);
}

static troupe_status declare(void *self, troupe_blueprint *blueprint)
{
    struct gpt *gpt = self;
    troupe_declare_samples(blueprint, gpt->context, TROUPE_TOKENS, gpt->vocab);
    gpt->tokens = declare_tensor(blueprint, "wte", "weight", gpt->vocab, gpt->width, deviation);
    gpt->positions = declare_tensor(blueprint, "wpe", "weight", gpt->context, gpt->width, deviation);
    for (size_t i = 0; i < gpt->layers; i++)
        declare_block(gpt, blueprint, i);
    gpt->final_norm = declare_layer(blueprint, "", "ln_f", 0, gpt->width, 1); /* in the last block */

    for (size_t i = 0; i <= gpt->layers; i++)
        gpt->stream[i] = troupe_declare_buffer(blueprint, gpt->width);
    gpt->normed = troupe_declare_narrow_buffer(blueprint, gpt->width);
    gpt->logits = troupe_declare_narrow_buffer(blueprint, gpt->vocab);
    gpt->stream_grad = troupe_declare_buffer(blueprint, gpt->width);
    gpt->hidden_grad = troupe_declare_narrow_buffer(blueprint, gpt->width);
    gpt->qkv_grad = troupe_declare_narrow_buffer(blueprint, 3 * gpt->width);
    gpt->wide_grad = troupe_declare_narrow_buffer(blueprint, EXPANSION * gpt->width);

    troupe_declare_alias(blueprint, gpt->tokens, "lm_head.weight");
    troupe_declare_croppable(blueprint, gpt->positions);
    troupe_declare_ignored(blueprint, "*.attn.bias"); /* the causal mask, which older files keep */
    troupe_declare_ignored(blueprint, "*.attn.masked_bias");
    declare_configuration(gpt, blueprint);
    return TROUPE_OK;
}

/* Forward */

#define AT(buffer) troupe_scratch(pass, buffer)

/* All of a block but its last product, whose result backward does not need. */
static void activate(const struct gpt *gpt, troupe_pass *pass, size_t index)
{
    const struct block *block = &gpt->blocks[index];
    const struct activations *kept = &block->kept;
    troupe_norm(pass, AT(kept->normed), AT(gpt->stream[index]), block->norm_1);
    troupe_linear(pass, AT(kept->qkv), AT(kept->normed), block->qkv);
    troupe_flash_attention(pass, AT(kept->attended), AT(kept->statistics), AT(kept->qkv), gpt->heads);
    troupe_linear_residual(pass, AT(kept->middle), AT(gpt->stream[index]), AT(kept->attended),
                           block->attention_out);

    troupe_norm(pass, AT(kept->normed_middle), AT(kept->middle), block->norm_2);
    troupe_linear_gelu(pass, AT(kept->activated), AT(kept->expanded), AT(kept->normed_middle), block->expand);
}

static troupe_status forward(void *self, troupe_pass *pass)
{
    const struct gpt *gpt = self;
    troupe_embed(pass, AT(gpt->stream[0]), troupe_parameter(pass, gpt->tokens),
                 troupe_parameter(pass, gpt->positions));
    for (size_t i = 0; i < gpt->layers; i++) {
        const struct block *block = &gpt->blocks[i];
        activate(gpt, pass, i);
        troupe_linear_residual(pass, AT(gpt->stream[i + 1]), AT(block->kept.middle),
                               AT(block->kept.activated), block->contract);
    }

    troupe_norm(pass, AT(gpt->normed), AT(gpt->stream[gpt->layers]), gpt->final_norm);
    troupe_matmul(pass, AT(gpt->logits), AT(gpt->normed),
                  troupe_transposed(troupe_parameter(pass, gpt->tokens)));
    troupe_cross_entropy(pass, AT(gpt->logits), AT(gpt->logits));
    return TROUPE_OK;
}

/* Backward */

static troupe_matrix added_to(troupe_matrix matrix)
{
    matrix.flags |= TROUPE_ACCUMULATE;
    return matrix;
}

static void block_backward(const struct gpt *gpt, troupe_pass *pass, size_t index)
{
    const struct block *block = &gpt->blocks[index];
    const struct activations *kept = &block->kept;
    troupe_matrix stream = AT(gpt->stream_grad), hidden = AT(gpt->hidden_grad), qkv = AT(gpt->qkv_grad),
                  wide = AT(gpt->wide_grad);
    troupe_linear_backward_through_gelu(pass, wide, stream, AT(kept->activated), AT(kept->expanded),
                                        block->contract);
    troupe_linear_backward(pass, hidden, wide, AT(kept->normed_middle), block->expand);
    troupe_norm_backward(pass, added_to(stream), hidden, AT(kept->middle), block->norm_2);

    troupe_linear_backward(pass, hidden, stream, AT(kept->attended), block->attention_out);
    troupe_flash_attention_backward(pass, qkv, hidden, AT(kept->attended), AT(kept->statistics),
                                    AT(kept->qkv), gpt->heads);
    troupe_linear_backward(pass, hidden, qkv, AT(kept->normed), block->qkv);
    troupe_norm_backward(pass, added_to(stream), hidden, AT(gpt->stream[index]), block->norm_1);
}

static troupe_status backward(void *self, troupe_pass *pass)
{
    const struct gpt *gpt = self;
    troupe_matmul(pass, troupe_gradient(pass, gpt->tokens), troupe_transposed(AT(gpt->logits)),
                  AT(gpt->normed));
    troupe_matmul(pass, AT(gpt->hidden_grad), AT(gpt->logits), troupe_parameter(pass, gpt->tokens));
    troupe_norm_backward(pass, AT(gpt->stream_grad), AT(gpt->hidden_grad), AT(gpt->stream[gpt->layers]),
                         gpt->final_norm);

    for (size_t i = gpt->layers; i-- > 0;) {
        if (gpt->recomputes && i + 1 < gpt->layers)
            activate(gpt, pass, i);
        block_backward(gpt, pass, i);
    }

    troupe_matrix positions = troupe_gradient(pass, gpt->positions);
    troupe_embed_backward(pass, troupe_gradient(pass, gpt->tokens), positions, AT(gpt->stream_grad));
    troupe_gradient_done(pass, gpt->positions);
    troupe_gradient_done(pass, gpt->tokens);
    return TROUPE_OK;
}

TROUPE_MODEL("gpt2", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_HOOK(declare, declare), TROUPE_HOOK(forward, forward), TROUPE_HOOK(backward, backward));
