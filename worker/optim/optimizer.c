#include "worker/optim/optimizer.h"

#include "base/memory.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static bool is_adam(const OptimizerSpec *spec)
{
    return strcmp(spec->name, "sgd") != 0;
}

size_t optimizer_moments(const OptimizerSpec *spec)
{
    return is_adam(spec) ? 2 : spec->momentum > 0;
}

static bool decays(const OptimizerSpec *spec, const char *tensor_name)
{
    for (size_t i = 0; i < spec->n_no_decay; i++)
        if (fnmatch(spec->no_decay[i], tensor_name, 0) == 0)
            return false;
    return true;
}

void optimizer_add(struct optimizer *optimizer, size_t tensor, const char *name, struct update_span span)
{
    optimizer->spans = memory_grow(optimizer->spans, optimizer->count, sizeof *optimizer->spans);
    *APPEND(optimizer->parts, optimizer->count) =
        (struct optimizer_part){tensor, decays(optimizer->job->optimizer, name), span};
}

void optimizer_free(struct optimizer *optimizer)
{
    free(optimizer->spans);
    free(optimizer->parts);
    *optimizer = (struct optimizer){0};
}

static struct update_rule rule_of(const JobSpec *job, const struct update *update)
{
    const OptimizerSpec *spec = job->optimizer;
    double limit = job->trainer->clip_grad_norm;
    float clipping = limit > 0 ? (float)fmin(1, limit / (update->norm + 1e-6)) : 1; /* as clip_grad_norm_ */
    return (struct update_rule){
        .kind = is_adam(spec)         ? UPDATE_ADAM
                : spec->momentum == 0 ? UPDATE_SGD
                : spec->nesterov      ? UPDATE_NESTEROV
                                      : UPDATE_MOMENTUM,
        .scale = clipping / (float)update->loss_scale,
        .clamp = job->trainer->clip_grad_value > 0 ? (float)job->trainer->clip_grad_value : INFINITY,
        .momentum = (float)spec->momentum,
        .one_minus_beta1 = (float)(1 - spec->betas[0]),
        .beta2 = (float)spec->betas[1],
        .one_minus_beta2 = (float)(1 - spec->betas[1]),
        .eps = (float)spec->eps,
    };
}

static struct update_span span_of(const struct optimizer_part *part, const OptimizerSpec *spec,
                                  const struct update *update)
{
    struct update_span span = part->span;
    double rate = update->rate, decay = part->decays ? spec->weight_decay : 0;
    bool decouples_decay = strcmp(spec->name, "adamw") == 0;
    span.l2 = decouples_decay ? 0 : (float)decay;
    span.shrink = decouples_decay ? (float)(1 - rate * decay) : 1;
    span.rate = (float)rate;

    if (is_adam(spec)) {
        double steps = (double)update->steps[part->tensor];
        span.rate = (float)(rate / (1 - pow(spec->betas[0], steps)));
        span.correction = (float)(1 / sqrt(1 - pow(spec->betas[1], steps)));
    }
    return span;
}

void optimizer_step(struct optimizer *optimizer, const struct update *update)
{
    struct update_rule rule = rule_of(optimizer->job, update);
    rule.rounded_type = optimizer->precision;
    rule.others_read = optimizer->others_read;
    size_t count = 0;
    for (const struct optimizer_part *part = optimizer->parts; part < optimizer->parts + optimizer->count;
         part++)
        if (update->users[part->tensor] > 0)
            optimizer->spans[count++] = span_of(part, optimizer->job->optimizer, update);
    optimizer->device->ops->update(optimizer->device, &rule, optimizer->spans, count);
}
