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

void optimizer_add(struct optimizer *optimizer, size_t tensor, size_t group, const char *name,
                   struct update_span span)
{
    optimizer->spans = memory_grow(optimizer->spans, optimizer->count, sizeof *optimizer->spans);
    *APPEND(optimizer->parts, optimizer->count) =
        (struct optimizer_part){tensor, group, decays(optimizer->job->optimizer, name), span};
}

void optimizer_free(struct optimizer *optimizer)
{
    free(optimizer->spans);
    free(optimizer->parts);
    *optimizer = (struct optimizer){0};
}

static struct update_rule rule_of(const JobSpec *job, const struct param_group *param_group,
                                  const struct update *update)
{
    double limit = job->trainer->clip_grad_norm;
    float clipping = limit > 0 ? (float)fmin(1, limit / (update->norm + 1e-6)) : 1; /* as clip_grad_norm_ */
    bool has_momentum = job->optimizer->momentum > 0 && param_group->momentum > 0;
    return (struct update_rule){
        .kind = is_adam(job->optimizer) ? UPDATE_ADAM
                : !has_momentum         ? UPDATE_SGD
                : param_group->nesterov ? UPDATE_NESTEROV
                                        : UPDATE_MOMENTUM,
        .scale = clipping / (float)update->loss_scale,
        .clamp = job->trainer->clip_grad_value > 0 ? (float)job->trainer->clip_grad_value : INFINITY,
        .momentum = (float)param_group->momentum,
        .one_minus_beta1 = (float)(1 - param_group->beta1),
        .beta2 = (float)param_group->beta2,
        .one_minus_beta2 = (float)(1 - param_group->beta2),
        .eps = (float)param_group->eps,
    };
}

static struct update_span span_of(const struct optimizer_part *part, enum update_kind kind,
                                  const struct param_group *param_group, const struct update *update)
{
    struct update_span span = part->span;
    double rate = update->rate * param_group->rate_factor, decay = part->decays ? param_group->decay : 0;
    span.l2 = param_group->decouples_decay ? 0 : (float)decay;
    span.shrink = param_group->decouples_decay ? (float)(1 - rate * decay) : 1;
    span.rate = (float)rate;

    if (kind == UPDATE_ADAM) {
        double steps = (double)update->steps[part->tensor];
        span.rate = (float)(rate / (1 - pow(param_group->beta1, steps)));
        span.correction = (float)(1 / sqrt(1 - pow(param_group->beta2, steps)));
    }
    return span;
}

static void step_group(struct optimizer *optimizer, size_t group, const struct param_group *param_group,
                       const struct update *update)
{
    struct update_rule rule = rule_of(optimizer->job, param_group, update);
    size_t count = 0;
    for (const struct optimizer_part *part = optimizer->parts; part < optimizer->parts + optimizer->count;
         part++)
        if (part->group == group && update->users[part->tensor] > 0)
            optimizer->spans[count++] = span_of(part, rule.kind, param_group, update);
    optimizer->device->ops->update(optimizer->device, &rule, optimizer->spans, count);
}

void optimizer_step(struct optimizer *optimizer, const struct update *update)
{
    const OptimizerSpec *spec = optimizer->job->optimizer;
    if (update->group_count == 0)
        step_group(optimizer, 0,
                   &(struct param_group){1, spec->betas[0], spec->betas[1], spec->eps, spec->weight_decay,
                                         strcmp(spec->name, "adamw") == 0, spec->momentum, spec->nesterov},
                   update);
    for (size_t group = 0; group < update->group_count; group++)
        step_group(optimizer, group, &update->groups[group], update);
}
