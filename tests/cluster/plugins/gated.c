/* A model with what `mlp` lacks: y = (x wᵀ + middle) wᵀ + gate, with squared error, in 4 dimensions.
 * `w` is tied, so its gradient stays open through backward. `gate` is used only by a micro-batch whose
 * first input is positive, and `idle` never. `mischief` has it misbehave. It reads its inputs on the
 * host, so it is for the CPU only. */
#include <troupe/model.h>

#include <math.h>
#include <stdlib.h>

enum { WIDTH = 4 };
enum mischief {
    NONE,
    INFINITE_GRADIENT,
    WRONG_SHAPE,
    LATE_GRADIENT,
    NO_LOSS,
    HOST_POINTER,
    NARROW_BUFFER,
    WIDE_BUFFER,
    EARLIER_BLOCK,
    KEPT_MATRIX
};

struct gated {
    enum mischief mischief;
    troupe_tensor w, middle, idle, gate;
    troupe_buffer hidden, output, error, hidden_error;
};

static troupe_status create(void **self, troupe_options *options)
{
    static const char *const kinds[] = {
        "none",          "infinite_gradient", "wrong_shape",   "late_gradient", "no_loss", "host_pointer",
        "narrow_buffer", "wide_buffer",       "earlier_block", "kept_matrix",   NULL};
    struct gated *gated = *self = calloc(1, sizeof *gated);
    if (!gated)
        return troupe_fail(options, "out of memory");
    gated->mischief = (enum mischief)troupe_option_choice(options, "mischief", kinds);
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static troupe_status declare(void *self, troupe_blueprint *blueprint)
{
    static const size_t shape[] = {WIDTH, WIDTH};
    struct gated *gated = self;
    troupe_declare_samples(blueprint, WIDTH, TROUPE_VALUES, WIDTH);
    gated->w = troupe_declare_parameter(blueprint, "w", shape, 2, TROUPE_NORMAL, 0.5);
    troupe_declare_block(blueprint);
    gated->middle = troupe_declare_parameter(blueprint, "middle", shape, 1, TROUPE_CONSTANT, 0.5);
    troupe_declare_block(blueprint);
    gated->idle = troupe_declare_parameter(blueprint, "idle", shape, 1, TROUPE_CONSTANT, 2);
    troupe_declare_block(blueprint);
    gated->gate = troupe_declare_parameter(blueprint, "gate", shape, 1, TROUPE_CONSTANT, 1);
    gated->hidden = (gated->mischief == NARROW_BUFFER ? troupe_declare_narrow_buffer
                                                      : troupe_declare_buffer)(blueprint, WIDTH);
    gated->output = troupe_declare_buffer(blueprint, WIDTH);
    gated->error = troupe_declare_buffer(blueprint, WIDTH);
    gated->hidden_error = troupe_declare_buffer(blueprint, WIDTH);
    return TROUPE_OK;
}

static bool is_open(troupe_pass *pass)
{
    return *(const float *)troupe_inputs(pass).data > 0;
}

static troupe_status forward(void *self, troupe_pass *pass)
{
    const struct gated *gated = self;
    troupe_matrix w = troupe_transposed(troupe_parameter(pass, gated->w));
    troupe_matrix hidden = troupe_scratch(pass, gated->hidden), output = troupe_scratch(pass, gated->output);

    troupe_matmul(pass, hidden, troupe_inputs(pass),
                  gated->mischief == WRONG_SHAPE ? troupe_parameter(pass, gated->idle) : w);
    troupe_matrix middle = troupe_parameter(pass, gated->middle);
    if (gated->mischief == HOST_POINTER)
        middle.data = self;
    troupe_add_bias(pass, hidden, middle, TROUPE_IDENTITY);
    troupe_matmul(pass, output, hidden, w);
    if (gated->mischief == WIDE_BUFFER)
        troupe_linear(pass, output, hidden, (troupe_layer){gated->w, gated->middle});
    if (is_open(pass))
        troupe_add_bias(pass, output, troupe_parameter(pass, gated->gate), TROUPE_IDENTITY);
    if (gated->mischief == EARLIER_BLOCK || gated->mischief == KEPT_MATRIX) {
        troupe_parameter(pass, gated->gate);
        troupe_add_bias(pass, output,
                        gated->mischief == KEPT_MATRIX ? middle : troupe_parameter(pass, gated->middle),
                        TROUPE_IDENTITY);
    }
    if (gated->mischief != NO_LOSS)
        troupe_squared_error(pass, troupe_scratch(pass, gated->error), output);
    return TROUPE_OK;
}

static troupe_status backward(void *self, troupe_pass *pass)
{
    const struct gated *gated = self;
    troupe_matrix error = troupe_scratch(pass, gated->error),
                  hidden_error = troupe_scratch(pass, gated->hidden_error);

    if (is_open(pass))
        troupe_sum_rows(pass, troupe_gradient(pass, gated->gate), error);
    troupe_gradient_done(pass, gated->gate);
    troupe_gradient_done(pass, gated->mischief == LATE_GRADIENT ? gated->w : gated->idle);
    troupe_matmul(pass, troupe_gradient(pass, gated->w), troupe_transposed(error),
                  troupe_scratch(pass, gated->hidden));

    troupe_matmul(pass, hidden_error, error, troupe_parameter(pass, gated->w));
    troupe_matrix middle = troupe_gradient(pass, gated->middle);
    troupe_sum_rows(pass, middle, hidden_error);
    if (gated->mischief == INFINITE_GRADIENT && is_open(pass))
        ((float *)middle.data)[WIDTH - 1] = INFINITY;
    troupe_gradient_done(pass, gated->middle);

    troupe_matmul(pass, troupe_gradient(pass, gated->w), troupe_transposed(hidden_error),
                  troupe_inputs(pass));
    return TROUPE_OK; /* with `w` left for troupe to finish */
}

TROUPE_MODEL("gated", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
             TROUPE_HOOK(declare, declare), TROUPE_HOOK(forward, forward), TROUPE_HOOK(backward, backward));
