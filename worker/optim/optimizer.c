#include "worker/optim/optimizer.h"

#include "base/memory.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static enum update_kind kind_of(const OptimizerSpec *spec)
{
    if (strcmp(spec->name, "sgd") != 0)
        return UPDATE_ADAM;
    return spec->nesterov ? UPDATE_NESTEROV : spec->momentum > 0 ? UPDATE_MOMENTUM : UPDATE_SGD;
}

size_t optimizer_moments(const OptimizerSpec *spec)
{
    enum update_kind kind = kind_of(spec);
    return kind == UPDATE_ADAM ? 2 : kind != UPDATE_SGD;
}

static bool decays(const OptimizerSpec *spec, const char *tensor_name)
{
    for (size_t i = 0; i < spec->n_no_decay; i++)
        if (fnmatch(spec->no_decay[i], tensor_name, 0) == 0)
            return false;
    return true;
}

static struct update_rule rule_of(const JobSpec *job)
{
    const OptimizerSpec *spec = job->optimizer;
    return (struct update_rule){
        .kind = kind_of(spec),
        .clamp = job->trainer->clip_grad_value > 0 ? (float)job->trainer->clip_grad_value : INFINITY,
        .momentum = (float)spec->momentum,
        .one_minus_beta1 = (float)(1 - spec->betas[0]),
        .beta2 = (float)spec->betas[1],
        .one_minus_beta2 = (float)(1 - spec->betas[1]),
        .eps = (float)spec->eps,
    };
}

void optimizer_add(struct optimizer *optimizer, size_t tensor, const char *name, struct update_span span)
{
    const OptimizerSpec *spec = optimizer->job->optimizer;
    optimizer->spans = memory_grow(optimizer->spans, optimizer->count, sizeof *optimizer->spans);
    *APPEND(optimizer->parts, optimizer->count) =
        (struct optimizer_part){tensor, decays(spec, name) ? spec->weight_decay : 0, span};
}

void optimizer_free(struct optimizer *optimizer)
{
    free(optimizer->spans);
    free(optimizer->parts);
    *optimizer = (struct optimizer){0};
}

static struct update_span span_of(const OptimizerSpec *spec, const struct optimizer_part *part,
                                  const struct update *update)
{
    struct update_span span = part->span;
    bool decouples_decay = strcmp(spec->name, "adamw") == 0;
    span.l2 = decouples_decay ? 0 : (float)part->decay;
    span.shrink = decouples_decay ? (float)(1 - update->rate * part->decay) : 1;
    span.rate = (float)update->rate;

    if (kind_of(spec) == UPDATE_ADAM) {
        double steps = (double)update->steps[part->tensor];
        span.rate = (float)(update->rate / (1 - pow(spec->betas[0], steps)));
        span.correction = (float)(1 / sqrt(1 - pow(spec->betas[1], steps)));
    }
    return span;
}

void optimizer_step(struct optimizer *optimizer, const struct update *update)
{
    struct update_rule rule = rule_of(optimizer->job);
    double limit = optimizer->job->trainer->clip_grad_norm;
    rule.scale = limit > 0 ? (float)fmin(1, limit / (update->norm + 1e-6)) : 1; /* as clip_grad_norm_ */
    rule.scale /= (float)update->loss_scale;

    size_t count = 0;
    for (size_t i = 0; i < optimizer->count; i++)
        if (update->users[optimizer->parts[i].tensor] > 0)
            optimizer->spans[count++] = span_of(optimizer->job->optimizer, &optimizer->parts[i], update);
    optimizer->device->ops->update(optimizer->device, &rule, optimizer->spans, count);
}
