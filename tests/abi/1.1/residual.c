/* A classifier with a shortcut: scores = relu(x Wᵀ + b) Vᵀ + x Uᵀ. It runs on any device, since it touches
 * its matrices only through troupe's kernels. */
#include <troupe/model.h>

#include <math.h>
#include <stdlib.h>

struct residual {
    size_t inputs, width, classes;
    troupe_tensor w, b, v, u;
    troupe_buffer hidden, scores, score_error, hidden_error;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct residual *model = *self = calloc(1, sizeof *model);
    if (!model)
        return troupe_fail(options, "out of memory");
    model->inputs = (size_t)troupe_option_integer(options, "inputs", 784, 1, 1 << 20);
    model->width = (size_t)troupe_option_integer(options, "width", 128, 1, 1 << 20);
    model->classes = (size_t)troupe_option_integer(options, "classes", 10, 2, 1 << 20);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_tensor declare_matrix(troupe_blueprint *blueprint, const char *name, size_t rows,
                                    size_t columns)
{
    const size_t shape[] = {rows, columns};
    return troupe_declare_parameter(blueprint, name, shape, 2, TROUPE_UNIFORM, 1 / sqrt((double)columns));
}

static troupe_status declare(void *self, troupe_blueprint *blueprint)
{
    struct residual *model = self;
    troupe_declare_samples(blueprint, model->inputs, TROUPE_CLASSES, model->classes);
    model->w = declare_matrix(blueprint, "w", model->width, model->inputs);
    model->b = troupe_declare_parameter(blueprint, "b", &model->width, 1, TROUPE_CONSTANT, 0);
    model->v = declare_matrix(blueprint, "v", model->classes, model->width);
    model->u = declare_matrix(blueprint, "u", model->classes, model->inputs);
    model->hidden = troupe_declare_buffer(blueprint, model->width);
    model->hidden_error = troupe_declare_buffer(blueprint, model->width);
    model->scores = troupe_declare_buffer(blueprint, model->classes);
    model->score_error = troupe_declare_buffer(blueprint, model->classes);
    return TROUPE_OK;
}

static troupe_status forward(void *self, troupe_pass *pass)
{
    const struct residual *model = self;
    troupe_matrix x = troupe_inputs(pass), hidden = troupe_scratch(pass, model->hidden);
    troupe_matrix scores = troupe_scratch(pass, model->scores);
    troupe_matmul(pass, hidden, x, troupe_transposed(troupe_parameter(pass, model->w)));
    troupe_add_bias(pass, hidden, troupe_parameter(pass, model->b), TROUPE_RELU);
    troupe_matmul(pass, scores, hidden, troupe_transposed(troupe_parameter(pass, model->v)));

    troupe_matrix more_scores = scores;
    more_scores.flags |= TROUPE_ACCUMULATE;
    troupe_matmul(pass, more_scores, x, troupe_transposed(troupe_parameter(pass, model->u)));
    troupe_cross_entropy(pass, troupe_scratch(pass, model->score_error), scores);
    return TROUPE_OK;
}

/* Each gradient can leave for the other workers as soon as it is done, so the last declared come first. */
static troupe_status backward(void *self, troupe_pass *pass)
{
    const struct residual *model = self;
    troupe_matrix x = troupe_inputs(pass), hidden = troupe_scratch(pass, model->hidden);
    troupe_matrix error = troupe_scratch(pass, model->score_error),
                  hidden_error = troupe_scratch(pass, model->hidden_error);
    troupe_matmul(pass, troupe_gradient(pass, model->u), troupe_transposed(error), x);
    troupe_gradient_done(pass, model->u);
    troupe_matmul(pass, troupe_gradient(pass, model->v), troupe_transposed(error), hidden);
    troupe_gradient_done(pass, model->v);

    troupe_matmul(pass, hidden_error, error, troupe_parameter(pass, model->v));
    troupe_relu_backward(pass, hidden_error, hidden);
    troupe_sum_rows(pass, troupe_gradient(pass, model->b), hidden_error);
    troupe_gradient_done(pass, model->b);
    troupe_matmul(pass, troupe_gradient(pass, model->w), troupe_transposed(hidden_error), x);
    troupe_gradient_done(pass, model->w);
    return TROUPE_OK;
}

TROUPE_MODEL("residual", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_HOOK(declare, declare), TROUPE_HOOK(forward, forward), TROUPE_HOOK(backward, backward));
