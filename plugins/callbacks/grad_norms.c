/* The stock `grad_norms` callback: logs the L2 norm of each parameter's gradient, and of them all, before any
 * clipping. */
#include <troupe/callback.h>

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

struct settings {
    int64_t every_steps;
    const char *match;
};

static troupe_status create(void **self, troupe_options *options)
{
    struct settings *settings = *self = calloc(1, sizeof *settings);
    if (!settings)
        return troupe_fail(options, "out of memory");
    settings->every_steps = troupe_option_integer(options, "every_steps", 1, 1, INT64_MAX);
    settings->match = troupe_option_text(options, "match", "*");
    return TROUPE_OK;
}

static troupe_status destroy(void *self)
{
    free(self);
    return TROUPE_OK;
}

static bool matches(const struct settings *settings, const char *tensor)
{
    return fnmatch(settings->match, tensor, 0) == 0;
}

static troupe_status check_match(void *self, troupe_trainer *trainer)
{
    const struct settings *settings = self;
    const char *tensor;
    for (size_t i = 0; (tensor = troupe_tensor_name(trainer, i)); i++)
        if (matches(settings, tensor))
            return TROUPE_OK;
    return troupe_fail(trainer,
                       "`match` is %s, which fits no parameter; it is a glob for a whole name, such as %s",
                       settings->match, troupe_tensor_name(trainer, 0));
}

/* With no `tensor`, that of the whole model. */
static troupe_status log_norm(troupe_trainer *trainer, const char *tensor)
{
    double norm;
    char metric[4097] = "total_grad_norm";
    if (troupe_gradient_norm(trainer, tensor, &norm) != TROUPE_OK)
        return TROUPE_FAILED;
    if (tensor && snprintf(metric, sizeof metric, "grad_norm/%s", tensor) >= (int)sizeof metric)
        return troupe_fail(trainer, "the name %.80s... is too long for a metric", tensor);

    troupe_log(trainer, metric, norm);
    return TROUPE_OK;
}

/* Every worker logs the same values, so none is lost with a worker. */
static troupe_status log_norms(void *self, troupe_trainer *trainer)
{
    const struct settings *settings = self;
    if (troupe_step(trainer) % settings->every_steps != 0)
        return TROUPE_OK;

    troupe_status status = log_norm(trainer, NULL);
    const char *tensor;
    for (size_t i = 0; status == TROUPE_OK && (tensor = troupe_tensor_name(trainer, i)); i++)
        if (matches(settings, tensor) && !troupe_tensor_is_frozen(trainer, tensor))
            status = log_norm(trainer, tensor);
    return status;
}

TROUPE_CALLBACK("grad_norms", TROUPE_HOOK(create, create), TROUPE_HOOK(destroy, destroy),
                TROUPE_HOOK(setup, check_match), TROUPE_HOOK(on_after_backward, log_norms));
