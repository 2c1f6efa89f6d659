/* The stock `gpt2` model, with the names, shapes and arithmetic of transformers' GPT2LMHeadModel, and no
 * dropout. */
#include <troupe/model.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PREFIX "transformer."

enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 16, MAX_TOKENS = 1 << 24, EXPANSION = 4, END_OF_TEXT = 50256 };

static const double deviation = 0.02;

/* A linear map, whose weight is [in, out], or a layer norm. */
struct pair {
    troupe_tensor weight, bias;
};

/* What a block's backward needs of its forward, beside its input. */
struct activations {
    troupe_buffer normed, qkv, attended, middle, normed_middle, expanded, activated;
};

struct block {
    struct pair norm_1, qkv, attention_out, norm_2, expand, contract;
    struct activations kept;
};

struct gpt {
    size_t layers, heads, width, context, vocab;
    bool recomputes; /* all blocks then share one set of activations */

    troupe_tensor tokens, positions;
    struct block blocks[MAX_LAYERS];
    struct pair final_norm;
    troupe_buffer stream[MAX_LAYERS + 1]; /* the residual stream, as each block finds it */
    troupe_buffer normed, logits;
    troupe_buffer stream_grad, narrow_grad, qkv_grad, wide_grad;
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
static struct pair declare_pair(troupe_blueprint *blueprint, const char *block, const char *name, size_t in,
                                size_t out, double scale)
{
    char owner[64];
    snprintf(owner, sizeof owner, "%s%s", block, name);
    troupe_tensor weight = declare_tensor(blueprint, owner, "weight", in, out, scale);
    return (struct pair){weight, declare_tensor(blueprint, owner, "bias", 0, out, 0)};
}

static struct activations declare_activations(troupe_blueprint *blueprint, size_t width)
{
    return (struct activations){
        .normed = troupe_declare_buffer(blueprint, width),
        .qkv = troupe_declare_buffer(blueprint, 3 * width),
        .attended = troupe_declare_buffer(blueprint, width),
        .middle = troupe_declare_buffer(blueprint, width),
        .normed_middle = troupe_declare_buffer(blueprint, width),
        .expanded = troupe_declare_buffer(blueprint, EXPANSION * width),
        .activated = troupe_declare_buffer(blueprint, EXPANSION * width),
    };
}

static void declare_block(struct gpt *gpt, troupe_blueprint *blueprint, size_t index)
{
    struct block *block = &gpt->blocks[index];
    size_t width = gpt->width;
    double residual_deviation = deviation / sqrt(2 * (double)gpt->layers);
    char name[32];
    snprintf(name, sizeof name, "h.%zu.", index);

    block->norm_1 = declare_pair(blueprint, name, "ln_1", 0, width, 1);
    block->qkv = declare_pair(blueprint, name, "attn.c_attn", width, 3 * width, deviation);
    block->attention_out = declare_pair(blueprint, name, "attn.c_proj", width, width, residual_deviation);
    block->norm_2 = declare_pair(blueprint, name, "ln_2", 0, width, 1);
    block->expand = declare_pair(blueprint, name, "mlp.c_fc", width, EXPANSION * width, deviation);
    block->contract =
        declare_pair(blueprint, name, "mlp.c_proj", EXPANSION * width, width, residual_deviation);
    block->kept = gpt->recomputes && index > 0 ? gpt->blocks[0].kept : declare_activations(blueprint, width);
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
    gpt->final_norm = declare_pair(blueprint, "", "ln_f", 0, gpt->width, 1);

    for (size_t i = 0; i <= gpt->layers; i++)
        gpt->stream[i] = troupe_declare_buffer(blueprint, gpt->width);
    gpt->normed = troupe_declare_buffer(blueprint, gpt->width);
    gpt->logits = troupe_declare_buffer(blueprint, gpt->vocab);
    gpt->stream_grad = troupe_declare_buffer(blueprint, gpt->width);
    gpt->narrow_grad = troupe_declare_buffer(blueprint, gpt->width);
    gpt->qkv_grad = troupe_declare_buffer(blueprint, 3 * gpt->width);
    gpt->wide_grad = troupe_declare_buffer(blueprint, EXPANSION * gpt->width);

    troupe_declare_alias(blueprint, gpt->tokens, "lm_head.weight");
    troupe_declare_croppable(blueprint, gpt->positions);
    troupe_declare_ignored(blueprint, "*.attn.bias"); /* the causal mask, which older files keep */
    troupe_declare_ignored(blueprint, "*.attn.masked_bias");
    declare_configuration(gpt, blueprint);
    return TROUPE_OK;
}

/* Forward */

#define AT(buffer) troupe_scratch(pass, buffer)

static troupe_matrix added_to(troupe_matrix matrix)
{
    matrix.flags |= TROUPE_ACCUMULATE;
    return matrix;
}

static void linear(troupe_pass *pass, struct pair layer, troupe_matrix out, troupe_matrix x)
{
    troupe_matmul(pass, out, x, troupe_parameter(pass, layer.weight));
    troupe_add_bias(pass, out, troupe_parameter(pass, layer.bias), TROUPE_IDENTITY);
}

static void norm(troupe_pass *pass, struct pair layer, troupe_matrix out, troupe_matrix x)
{
    troupe_layer_norm(pass, out, x, troupe_parameter(pass, layer.weight), troupe_parameter(pass, layer.bias));
}

/* All of a block but its last product, whose result backward does not need. */
static void activate(const struct gpt *gpt, troupe_pass *pass, size_t index)
{
    const struct block *block = &gpt->blocks[index];
    const struct activations *kept = &block->kept;
    norm(pass, block->norm_1, AT(kept->normed), AT(gpt->stream[index]));
    linear(pass, block->qkv, AT(kept->qkv), AT(kept->normed));
    troupe_attention(pass, AT(kept->attended), AT(kept->qkv), gpt->heads);
    troupe_copy(pass, AT(kept->middle), AT(gpt->stream[index]));
    linear(pass, block->attention_out, added_to(AT(kept->middle)), AT(kept->attended));

    norm(pass, block->norm_2, AT(kept->normed_middle), AT(kept->middle));
    linear(pass, block->expand, AT(kept->expanded), AT(kept->normed_middle));
    troupe_gelu(pass, AT(kept->activated), AT(kept->expanded));
}

static troupe_status forward(void *self, troupe_pass *pass)
{
    const struct gpt *gpt = self;
    troupe_embed(pass, AT(gpt->stream[0]), troupe_parameter(pass, gpt->tokens),
                 troupe_parameter(pass, gpt->positions));
    for (size_t i = 0; i < gpt->layers; i++) {
        const struct block *block = &gpt->blocks[i];
        activate(gpt, pass, i);
        troupe_copy(pass, AT(gpt->stream[i + 1]), AT(block->kept.middle));
        linear(pass, block->contract, added_to(AT(gpt->stream[i + 1])), AT(block->kept.activated));
    }

    norm(pass, gpt->final_norm, AT(gpt->normed), AT(gpt->stream[gpt->layers]));
    troupe_matmul(pass, AT(gpt->logits), AT(gpt->normed),
                  troupe_transposed(troupe_parameter(pass, gpt->tokens)));
    troupe_cross_entropy(pass, AT(gpt->logits), AT(gpt->logits));
    return TROUPE_OK;
}

/* Backward */

static void finish_bias(troupe_pass *pass, struct pair layer, troupe_matrix out_grad)
{
    troupe_sum_rows(pass, troupe_gradient(pass, layer.bias), out_grad);
    troupe_gradient_done(pass, layer.bias);
}

static void linear_backward(troupe_pass *pass, struct pair layer, troupe_matrix x_grad,
                            troupe_matrix out_grad, troupe_matrix x)
{
    finish_bias(pass, layer, out_grad);
    troupe_matmul(pass, troupe_gradient(pass, layer.weight), troupe_transposed(x), out_grad);
    troupe_gradient_done(pass, layer.weight);
    troupe_matmul(pass, x_grad, out_grad, troupe_transposed(troupe_parameter(pass, layer.weight)));
}

static void norm_backward(troupe_pass *pass, struct pair layer, troupe_matrix x_grad, troupe_matrix out_grad,
                          troupe_matrix x)
{
    finish_bias(pass, layer, out_grad);
    troupe_layer_norm_backward(pass, x_grad, troupe_gradient(pass, layer.weight), out_grad, x,
                               troupe_parameter(pass, layer.weight));
    troupe_gradient_done(pass, layer.weight);
}

static void block_backward(const struct gpt *gpt, troupe_pass *pass, size_t index)
{
    const struct block *block = &gpt->blocks[index];
    const struct activations *kept = &block->kept;
    troupe_matrix stream = AT(gpt->stream_grad), narrow = AT(gpt->narrow_grad), qkv = AT(gpt->qkv_grad),
                  wide = AT(gpt->wide_grad);
    linear_backward(pass, block->contract, wide, stream, AT(kept->activated));
    troupe_gelu_backward(pass, wide, AT(kept->expanded));
    linear_backward(pass, block->expand, narrow, wide, AT(kept->normed_middle));
    norm_backward(pass, block->norm_2, added_to(stream), narrow, AT(kept->middle));

    linear_backward(pass, block->attention_out, narrow, stream, AT(kept->attended));
    troupe_attention_backward(pass, qkv, narrow, AT(kept->qkv), gpt->heads);
    linear_backward(pass, block->qkv, narrow, qkv, AT(kept->normed));
    norm_backward(pass, block->norm_1, added_to(stream), narrow, AT(gpt->stream[index]));
}

static troupe_status backward(void *self, troupe_pass *pass)
{
    const struct gpt *gpt = self;
    troupe_matmul(pass, troupe_gradient(pass, gpt->tokens), troupe_transposed(AT(gpt->logits)),
                  AT(gpt->normed));
    troupe_matmul(pass, AT(gpt->narrow_grad), AT(gpt->logits), troupe_parameter(pass, gpt->tokens));
    norm_backward(pass, gpt->final_norm, AT(gpt->stream_grad), AT(gpt->narrow_grad),
                  AT(gpt->stream[gpt->layers]));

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
