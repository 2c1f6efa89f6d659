/* Model plugins: named tensors, and a forward and a backward pass over a micro-batch. A model that
 * computes only through the kernels below runs on every device; one that touches a matrix's data itself
 * must call troupe_declare_cpu_only.
 *
 * Beside create and destroy there are three hooks, all required:
 *
 *   declare(void *self, troupe_blueprint *blueprint)
 *       Once, after create: what a sample is, the parameters, and the buffers that passes need.
 *   forward(void *self, troupe_pass *pass)
 *       Computes the micro-batch's loss, in training and validation. It has at least one sample.
 *   backward(void *self, troupe_pass *pass)
 *       Follows forward in training, and writes the gradients.
 *
 * A misused call, such as a kernel on shapes that do not fit, does nothing, and fails the job with
 * a message when the hook returns. */
#ifndef TROUPE_MODEL_H
#define TROUPE_MODEL_H

#include "matrix.h"
#include "plugin.h"

/* Defines the plugin: a name, then its TROUPE_HOOK()s. */
#define TROUPE_MODEL(name, ...) TROUPE_PLUGIN_("model", troupe_matrix, name, __VA_ARGS__)

typedef struct troupe_blueprint troupe_blueprint;
typedef struct troupe_pass troupe_pass;

#define TROUPE_ARGS_BLUEPRINT (void *, troupe_blueprint *)
#define TROUPE_ARGS_PASS (void *, troupe_pass *)
#define TROUPE_FORMS_declare(X, hook) X(hook, BLUEPRINT)
#define TROUPE_FORMS_forward(X, hook) X(hook, PASS)
#define TROUPE_FORMS_backward(X, hook) X(hook, PASS)
#define TROUPE_MODEL_HOOKS(X) X(declare) X(forward) X(backward)

TROUPE_DECLARE_HOOKS_(TROUPE_MODEL_HOOKS)

typedef int32_t troupe_tensor; /* names a parameter and its gradient */
typedef int32_t troupe_buffer; /* names scratch memory with a row per sample, or per token */

/* The parameters of a linear layer, whose weight is [in, out], or of a layer norm, whose weight is its gain.
 */
typedef struct troupe_layer {
    troupe_tensor weight, bias;
} troupe_layer;

typedef enum { TROUPE_CLASSES = 1, TROUPE_VALUES, TROUPE_TOKENS } troupe_target;
typedef enum { TROUPE_CONSTANT = 1, TROUPE_UNIFORM, TROUPE_NORMAL } troupe_start;
typedef enum { TROUPE_IDENTITY = 0, TROUPE_RELU } troupe_activation;

typedef struct troupe_blueprint_api {
    void (*samples)(troupe_blueprint *, size_t, troupe_target, size_t);
    troupe_tensor (*parameter)(troupe_blueprint *, const char *, const size_t *, size_t, troupe_start,
                               double);
    troupe_buffer (*buffer)(troupe_blueprint *, size_t);
    void (*cpu_only)(troupe_blueprint *);
    void (*alias)(troupe_blueprint *, troupe_tensor, const char *);
    void (*croppable)(troupe_blueprint *, troupe_tensor);
    void (*ignored)(troupe_blueprint *, const char *);
    void (*file)(troupe_blueprint *, const char *, const char *);
    troupe_buffer (*narrow_buffer)(troupe_blueprint *, size_t);
    void (*block)(troupe_blueprint *);
} troupe_blueprint_api;

struct troupe_blueprint {
    troupe_call call;
    const troupe_blueprint_api *api;
};

typedef struct troupe_pass_api {
    troupe_matrix (*inputs)(troupe_pass *);
    troupe_matrix (*targets)(troupe_pass *);
    troupe_matrix (*buffer)(troupe_pass *, troupe_buffer);
    troupe_matrix (*parameter)(troupe_pass *, troupe_tensor);
    troupe_matrix (*gradient)(troupe_pass *, troupe_tensor);
    void (*gradient_done)(troupe_pass *, troupe_tensor);
    void (*matmul)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix);
    void (*add_bias)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_activation);
    void (*relu_backward)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*sum_rows)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*cross_entropy)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*squared_error)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*copy)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*embed)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix);
    void (*embed_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix);
    void (*layer_norm)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, troupe_matrix);
    void (*layer_norm_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, troupe_matrix,
                                troupe_matrix);
    void (*gelu)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*gelu_backward)(troupe_pass *, troupe_matrix, troupe_matrix);
    void (*attention)(troupe_pass *, troupe_matrix, troupe_matrix, size_t);
    void (*attention_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, size_t);
    void (*linear)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_layer, const troupe_matrix *,
                   const troupe_matrix *);
    void (*linear_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, troupe_layer,
                            const troupe_matrix *);
    void (*norm)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_layer);
    void (*norm_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, troupe_layer);
    void (*flash_attention)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix, size_t);
    void (*flash_attention_backward)(troupe_pass *, troupe_matrix, troupe_matrix, troupe_matrix,
                                     troupe_matrix, troupe_matrix, size_t);
} troupe_pass_api;

struct troupe_pass {
    troupe_call call;
    const troupe_pass_api *api;
};

/* Declaring */

/* Says what a sample is:
 *
 *   TROUPE_CLASSES   `inputs` numbers, with one of `outputs` classes as the target
 *   TROUPE_VALUES    `inputs` numbers, with `outputs` numbers as the target
 *   TROUPE_TOKENS    `inputs` tokens from a vocabulary of `outputs`. Each one's target is the next token. */
static inline void troupe_declare_samples(troupe_blueprint *blueprint, size_t inputs, troupe_target target,
                                          size_t outputs)
{
    blueprint->api->samples(blueprint, inputs, target, outputs);
}

/* `shape` has `rank` dimensions. Without `model.weights`, `start` gives the first values: the constant
 * `scale`, uniform within plus or minus `scale`, or normal with that standard deviation.
 *
 * Declare parameters in the order that forward uses them. Gradients are sent to the other workers in the
 * opposite order, while backward still runs. */
static inline troupe_tensor troupe_declare_parameter(troupe_blueprint *blueprint, const char *name,
                                                     const size_t *shape, size_t rank, troupe_start start,
                                                     double scale)
{
    return blueprint->api->parameter(blueprint, name, shape, rank, start, scale);
}

/* The parameters that are declared from here to the next such call are a block, such as one layer. At
 * trainer.zero_stage 3, which needs blocks, a worker has only the block that it uses and the next one. Since
 * ABI 1.4.
 *
 * At every stage, forward must use blocks in the order of their declaration, and backward in reverse. Either
 * may pass over some. Asking for a block's parameter or gradient ends the use of the block before it, and of
 * that block's matrices. Parameters that are declared before the first block can be used at any time, so put
 * tied weights there. */
static inline void troupe_declare_block(troupe_blueprint *blueprint)
{
    blueprint->api->block(blueprint);
}

/* Scratch memory, which keeps its contents from forward to backward. */
static inline troupe_buffer troupe_declare_buffer(troupe_blueprint *blueprint, size_t columns)
{
    return blueprint->api->buffer(blueprint, columns);
}

/* A buffer that is 16-bit under trainer.fused_kernels, and fp32 otherwise. In either case only troupe_matmul,
 * troupe_cross_entropy and the layers at the end of this file accept it. Since ABI 1.2. */
static inline troupe_buffer troupe_declare_narrow_buffer(troupe_blueprint *blueprint, size_t columns)
{
    return blueprint->api->narrow_buffer(blueprint, columns);
}

/* The model reads or writes matrices itself. `device: auto` is then the CPU; `cuda` and 16-bit precisions are
 * refused. */
static inline void troupe_declare_cpu_only(troupe_blueprint *blueprint)
{
    blueprint->api->cpu_only(blueprint);
}

/* Another name that the tensor may have in `model.weights`. If the file has it under several, they must be
 * equal. */
static inline void troupe_declare_alias(troupe_blueprint *blueprint, troupe_tensor tensor, const char *name)
{
    blueprint->api->alias(blueprint, tensor, name);
}

/* In `model.weights`, the tensor's first dimension may be longer. The extra rows are dropped. */
static inline void troupe_declare_croppable(troupe_blueprint *blueprint, troupe_tensor tensor)
{
    blueprint->api->croppable(blueprint, tensor);
}

/* Tensors in `model.weights` whose names match are skipped. Any other unknown tensor is refused. */
static inline void troupe_declare_ignored(troupe_blueprint *blueprint, const char *glob)
{
    blueprint->api->ignored(blueprint, glob);
}

/* A file that is written beside model.safetensors. */
static inline void troupe_declare_file(troupe_blueprint *blueprint, const char *name, const char *text)
{
    blueprint->api->file(blueprint, name, text);
}

/* Memory. Call these in every pass, since the memory may move between passes. */

/* [samples, inputs]. Read only, as the targets are. Tokens are TROUPE_INT32. In `troupe predict` a sample may
 * have fewer than `inputs` tokens. */
static inline troupe_matrix troupe_inputs(troupe_pass *pass)
{
    return pass->api->inputs(pass);
}

/* [samples, 1] of TROUPE_INT32 classes, [samples, outputs] of values, or tokens shaped as the inputs. */
static inline troupe_matrix troupe_targets(troupe_pass *pass)
{
    return pass->api->targets(pass);
}

/* [samples, columns], or with tokens [samples * tokens, columns] */
static inline troupe_matrix troupe_scratch(troupe_pass *pass, troupe_buffer buffer)
{
    return pass->api->buffer(pass, buffer);
}

/* Read only. Its last dimension gives the columns, and the others the rows. */
static inline troupe_matrix troupe_parameter(troupe_pass *pass, troupe_tensor tensor)
{
    return pass->api->parameter(pass, tensor);
}

/* Call it in backward, once for each write. The view's TROUPE_ACCUMULATE flag says whether to add or
 * overwrite. The optimizer skips a tensor whose gradient no worker asks for in a step. */
static inline troupe_matrix troupe_gradient(troupe_pass *pass, troupe_tensor tensor)
{
    return pass->api->gradient(pass, tensor);
}

/* Promises that this pass is done with the gradient, so that it can be sent and its memory reused. */
static inline void troupe_gradient_done(troupe_pass *pass, troupe_tensor tensor)
{
    pass->api->gradient_done(pass, tensor);
}

/* Kernels. The first matrix is the one written. */

/* c = a b. Only a and b may be transposed. */
static inline void troupe_matmul(troupe_pass *pass, troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    pass->api->matmul(pass, c, a, b);
}

/* x = activation(x + bias), where bias is one row. */
static inline void troupe_add_bias(troupe_pass *pass, troupe_matrix x, troupe_matrix bias,
                                   troupe_activation activation)
{
    pass->api->add_bias(pass, x, bias, activation);
}

/* Zeroes `gradient` wherever the ReLU's `output` is zero. */
static inline void troupe_relu_backward(troupe_pass *pass, troupe_matrix gradient, troupe_matrix output)
{
    pass->api->relu_backward(pass, gradient, output);
}

/* `sum`, one row, is the sum of the rows of x. */
static inline void troupe_sum_rows(troupe_pass *pass, troupe_matrix sum, troupe_matrix x)
{
    pass->api->sum_rows(pass, sum, x);
}

/* Obeys TROUPE_ACCUMULATE, as every kernel below does when it writes a gradient. */
static inline void troupe_copy(troupe_pass *pass, troupe_matrix to, troupe_matrix from)
{
    pass->api->copy(pass, to, from);
}

/* Each token's row of `table`, plus its position's row of `positions`. */
static inline void troupe_embed(troupe_pass *pass, troupe_matrix out, troupe_matrix table,
                                troupe_matrix positions)
{
    pass->api->embed(pass, out, table, positions);
}

static inline void troupe_embed_backward(troupe_pass *pass, troupe_matrix table_gradient,
                                         troupe_matrix positions_gradient, troupe_matrix out_gradient)
{
    pass->api->embed_backward(pass, table_gradient, positions_gradient, out_gradient);
}

/* Over each row, with an epsilon of 1e-5. */
static inline void troupe_layer_norm(troupe_pass *pass, troupe_matrix out, troupe_matrix x,
                                     troupe_matrix gain, troupe_matrix bias)
{
    pass->api->layer_norm(pass, out, x, gain, bias);
}

/* The bias's gradient is troupe_sum_rows of `out_gradient`. */
static inline void troupe_layer_norm_backward(troupe_pass *pass, troupe_matrix x_gradient,
                                              troupe_matrix gain_gradient, troupe_matrix out_gradient,
                                              troupe_matrix x, troupe_matrix gain)
{
    pass->api->layer_norm_backward(pass, x_gradient, gain_gradient, out_gradient, x, gain);
}

/* With the tanh approximation. */
static inline void troupe_gelu(troupe_pass *pass, troupe_matrix out, troupe_matrix x)
{
    pass->api->gelu(pass, out, x);
}

/* Multiplies `gradient` by the slope at x. */
static inline void troupe_gelu_backward(troupe_pass *pass, troupe_matrix gradient, troupe_matrix x)
{
    pass->api->gelu_backward(pass, gradient, x);
}

/* Causal, within each sample. A row of `qkv` has the queries of all heads, then the keys, then the values. */
static inline void troupe_attention(troupe_pass *pass, troupe_matrix out, troupe_matrix qkv, size_t heads)
{
    pass->api->attention(pass, out, qkv, heads);
}

/* Computes the attention weights again, so none are kept. It overwrites `qkv_gradient`. */
static inline void troupe_attention_backward(troupe_pass *pass, troupe_matrix qkv_gradient,
                                             troupe_matrix out_gradient, troupe_matrix qkv, size_t heads)
{
    pass->api->attention_backward(pass, qkv_gradient, out_gradient, qkv, heads);
}

/* The losses compare `outputs` with the targets and report the result. They overwrite `gradient`
 * with that of the step's mean loss, so backward needs no further scaling. It may be `outputs` itself. */

/* Both may be narrow buffers, or neither. */
static inline void troupe_cross_entropy(troupe_pass *pass, troupe_matrix gradient, troupe_matrix outputs)
{
    pass->api->cross_entropy(pass, gradient, outputs);
}

static inline void troupe_squared_error(troupe_pass *pass, troupe_matrix gradient, troupe_matrix outputs)
{
    pass->api->squared_error(pass, gradient, outputs);
}

/* Layers, since ABI 1.2. Each does the work of several kernels above, and trainer.fused_kernels fuses them.
 *
 * Every matrix here is a narrow buffer, unless it is said to be fp32. Results are overwritten. A backward
 * call also writes the gradients of the layer's two parameters, and calls troupe_gradient_done for them, so a
 * layer can be used only once in a pass. */

/* out = x weight + bias */
static inline void troupe_linear(troupe_pass *pass, troupe_matrix out, troupe_matrix x, troupe_layer layer)
{
    pass->api->linear(pass, out, x, layer, NULL, NULL);
}

/* out = residual + x weight + bias. `out` and `residual` are two fp32 buffers. */
static inline void troupe_linear_residual(troupe_pass *pass, troupe_matrix out, troupe_matrix residual,
                                          troupe_matrix x, troupe_layer layer)
{
    pass->api->linear(pass, out, x, layer, &residual, NULL);
}

/* before_gelu = x weight + bias, and out = gelu(before_gelu) */
static inline void troupe_linear_gelu(troupe_pass *pass, troupe_matrix out, troupe_matrix before_gelu,
                                      troupe_matrix x, troupe_layer layer)
{
    pass->api->linear(pass, out, x, layer, NULL, &before_gelu);
}

/* `out_gradient` is that of x weight + bias, and may be fp32. */
static inline void troupe_linear_backward(troupe_pass *pass, troupe_matrix x_gradient,
                                          troupe_matrix out_gradient, troupe_matrix x, troupe_layer layer)
{
    pass->api->linear_backward(pass, x_gradient, out_gradient, x, layer, NULL);
}

/* The same for the layer after a GELU, where x = gelu(before_gelu). `gradient` becomes that of `before_gelu`.
 */
static inline void troupe_linear_backward_through_gelu(troupe_pass *pass, troupe_matrix gradient,
                                                       troupe_matrix out_gradient, troupe_matrix x,
                                                       troupe_matrix before_gelu, troupe_layer layer)
{
    pass->api->linear_backward(pass, gradient, out_gradient, x, layer, &before_gelu);
}

/* troupe_layer_norm of x, which is fp32. */
static inline void troupe_norm(troupe_pass *pass, troupe_matrix out, troupe_matrix x, troupe_layer layer)
{
    pass->api->norm(pass, out, x, layer);
}

/* `x_gradient` is fp32 too, and may have TROUPE_ACCUMULATE. */
static inline void troupe_norm_backward(troupe_pass *pass, troupe_matrix x_gradient,
                                        troupe_matrix out_gradient, troupe_matrix x, troupe_layer layer)
{
    pass->api->norm_backward(pass, x_gradient, out_gradient, x, layer);
}

/* troupe_attention. `statistics` is a whole fp32 buffer with a column for each head, which only the backward
 * call can read. */
static inline void troupe_flash_attention(troupe_pass *pass, troupe_matrix out, troupe_matrix statistics,
                                          troupe_matrix qkv, size_t heads)
{
    pass->api->flash_attention(pass, out, statistics, qkv, heads);
}

/* `out` and `statistics` are as the forward call left them. */
static inline void troupe_flash_attention_backward(troupe_pass *pass, troupe_matrix qkv_gradient,
                                                   troupe_matrix out_gradient, troupe_matrix out,
                                                   troupe_matrix statistics, troupe_matrix qkv, size_t heads)
{
    pass->api->flash_attention_backward(pass, qkv_gradient, out_gradient, out, statistics, qkv, heads);
}

#endif
