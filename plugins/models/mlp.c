/* The stock `mlp` model: linear layers with ReLU between them, as torch.nn.Linear computes and
 * initialises them. */
#include <troupe/model.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_LAYERS = 1024, MAX_UNITS = 1 << 24 };
enum loss { CROSS_ENTROPY, MSE };

struct layer {
    troupe_tensor weight, bias; /* [out, in] and [out] */
    troupe_buffer output;       /* [samples, out], after the activation */
    troupe_buffer grad;         /* [samples, out], the gradient before the activation */
};

struct mlp {
    enum loss loss;
    size_t depth;
    int64_t sizes[MAX_LAYERS + 1];
    struct layer layers[MAX_LAYERS];
};

static troupe_status create(void **self, troupe_options *options)
{
    static const char *const losses[] = {[CROSS_ENTROPY] = "cross_entropy", [MSE] = "mse", NULL};

    struct mlp *mlp = *self = calloc(1, sizeof *mlp);
    if (!mlp)
        return troupe_fail(options, "out of memory");

    mlp->loss = (enum loss)troupe_option_choice(options, "loss", losses);
    size_t count = troupe_option_integers(options, "sizes", mlp->sizes, MAX_LAYERS + 1, 1, MAX_UNITS);
    if (count < 2)
        return troupe_option_refuse(options, "sizes",
                                    "needs the input's size and each layer's, such as [784, 512, 10]");
    mlp->depth = count - 1;
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status declare(void *self, troupe_blueprint *blueprint)
{
    struct mlp *mlp = self;
    troupe_declare_samples(blueprint, (size_t)mlp->sizes[0],
                           mlp->loss == MSE ? TROUPE_VALUES : TROUPE_CLASSES, (size_t)mlp->sizes[mlp->depth]);

    for (size_t i = 0; i < mlp->depth; i++) {
        struct layer *layer = &mlp->layers[i];
        size_t in = (size_t)mlp->sizes[i], out = (size_t)mlp->sizes[i + 1];
        double bound = 1 / sqrt((double)in);
        char name[48];

        troupe_declare_block(blueprint);
        snprintf(name, sizeof name, "layers.%zu.weight", i);
        layer->weight =
            troupe_declare_parameter(blueprint, name, (size_t[]){out, in}, 2, TROUPE_UNIFORM, bound);
        snprintf(name, sizeof name, "layers.%zu.bias", i);
        layer->bias = troupe_declare_parameter(blueprint, name, &out, 1, TROUPE_UNIFORM, bound);
        layer->output = troupe_declare_buffer(blueprint, out);
        layer->grad = troupe_declare_buffer(blueprint, out);
    }
    return TROUPE_OK;
}

static troupe_matrix input_of(const struct mlp *mlp, troupe_pass *pass, size_t layer)
{
    return layer == 0 ? troupe_inputs(pass) : troupe_scratch(pass, mlp->layers[layer - 1].output);
}

static troupe_status forward(void *self, troupe_pass *pass)
{
    const struct mlp *mlp = self;
    for (size_t i = 0; i < mlp->depth; i++) {
        const struct layer *layer = &mlp->layers[i];
        troupe_matrix output = troupe_scratch(pass, layer->output);
        troupe_matrix weight = troupe_parameter(pass, layer->weight);

        troupe_matmul(pass, output, input_of(mlp, pass, i), troupe_transposed(weight));
        troupe_add_bias(pass, output, troupe_parameter(pass, layer->bias),
                        i + 1 < mlp->depth ? TROUPE_RELU : TROUPE_IDENTITY);
    }

    const struct layer *last = &mlp->layers[mlp->depth - 1];
    troupe_matrix grad = troupe_scratch(pass, last->grad), output = troupe_scratch(pass, last->output);
    if (mlp->loss == MSE)
        troupe_squared_error(pass, grad, output);
    else
        troupe_cross_entropy(pass, grad, output);
    return TROUPE_OK;
}

static troupe_status backward(void *self, troupe_pass *pass)
{
    const struct mlp *mlp = self;
    for (size_t i = mlp->depth; i-- > 0;) {
        const struct layer *layer = &mlp->layers[i];
        troupe_matrix grad = troupe_scratch(pass, layer->grad), input = input_of(mlp, pass, i);

        troupe_sum_rows(pass, troupe_gradient(pass, layer->bias), grad);
        troupe_gradient_done(pass, layer->bias);
        troupe_matmul(pass, troupe_gradient(pass, layer->weight), troupe_transposed(grad), input);
        troupe_gradient_done(pass, layer->weight);

        if (i > 0) {
            troupe_matrix earlier = troupe_scratch(pass, mlp->layers[i - 1].grad);
            troupe_matmul(pass, earlier, grad, troupe_parameter(pass, layer->weight));
            troupe_relu_backward(pass, earlier, input);
        }
    }
    return TROUPE_OK;
}

TROUPE_MODEL("mlp", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy), TROUPE_HOOK(declare, declare),
             TROUPE_HOOK(forward, forward), TROUPE_HOOK(backward, backward));
