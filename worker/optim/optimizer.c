#include "worker/optim/optimizer.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 32 }; /* floats */

struct part {
    size_t tensor;
    double decay;
    int64_t steps;
    struct update_span span;
};

struct optimizer {
    const JobSpec *job;
    struct device *device;
    struct update_rule rule;
    bool decouples_decay;
    struct part *parts;
    size_t count;
    struct update_span *spans; /* those of one step */
};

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

enum status optimizer_create(const JobSpec *job, struct device *device, const struct owned_part *parts,
                             size_t count, struct optimizer **out, struct error *err)
{
    size_t moments = optimizer_moments(job->optimizer), length = 0;
    for (size_t i = 0; i < count; i++)
        length += round_up(parts[i].count, ALIGNMENT);

    void *memory;
    enum status status = device->ops->allocate(device, moments * length * sizeof(float), &memory, err);
    if (status != STATUS_OK)
        return error_wrap(err, status, "the optimizer's state");

    struct optimizer *optimizer = memory_new(1, sizeof *optimizer);
    *optimizer = (struct optimizer){
        .job = job,
        .device = device,
        .rule = rule_of(job),
        .decouples_decay = strcmp(job->optimizer->name, "adamw") == 0,
        .parts = memory_new(count, sizeof *optimizer->parts),
        .count = count,
        .spans = memory_new(count, sizeof *optimizer->spans),
    };

    for (size_t i = 0, at = 0; i < count; at += round_up(parts[i++].count, ALIGNMENT)) {
        optimizer->parts[i] = (struct part){
            .tensor = parts[i].tensor,
            .decay = decays(job->optimizer, parts[i].name) ? job->optimizer->weight_decay : 0,
            .span = {.parameters = parts[i].parameters,
                     .gradient = parts[i].gradient,
                     .first_moment = moments > 0 ? (float *)memory + at : NULL,
                     .second_moment = moments > 1 ? (float *)memory + length + at : NULL,
                     .count = parts[i].count},
        };
    }
    *out = optimizer;
    return STATUS_OK;
}

void optimizer_destroy(struct optimizer *optimizer)
{
    if (!optimizer)
        return;
    free(optimizer->spans);
    free(optimizer->parts);
    free(optimizer);
}

static struct update_span next_span(const struct optimizer *optimizer, struct part *part, double rate)
{
    struct update_span span = part->span;
    span.l2 = optimizer->decouples_decay ? 0 : (float)part->decay;
    span.shrink = optimizer->decouples_decay ? (float)(1 - rate * part->decay) : 1;
    span.rate = (float)rate;

    part->steps++;
    if (optimizer->rule.kind == UPDATE_ADAM) {
        const double *betas = optimizer->job->optimizer->betas;
        span.rate = (float)(rate / (1 - pow(betas[0], (double)part->steps)));
        span.correction = (float)(1 / sqrt(1 - pow(betas[1], (double)part->steps)));
    }
    return span;
}

void optimizer_step(struct optimizer *optimizer, double rate, double norm, const double *users)
{
    double limit = optimizer->job->trainer->clip_grad_norm;
    optimizer->rule.scale = limit > 0 ? (float)fmin(1, limit / (norm + 1e-6)) : 1; /* as clip_grad_norm_ */

    size_t count = 0;
    for (struct part *part = optimizer->parts; part < optimizer->parts + optimizer->count; part++)
        if (users[part->tensor] > 0)
            optimizer->spans[count++] = next_span(optimizer, part, rate);
    optimizer->device->ops->update(optimizer->device, &optimizer->rule, optimizer->spans, count);
}
