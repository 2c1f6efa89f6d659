/* What a guest sees of the trainer. */
#include "worker/train/trainer.h"

static const struct trainer *seen;

void scene_attach(const struct trainer *trainer)
{
    seen = trainer;
}

void troupe_guest_look(struct scene *out)
{
    const struct station *station = seen->station;
    *out = (struct scene){
        .generation = station->generation,
        .rank = station->rank,
        .world_size = station->plan.world_size,
        .step = seen->course->state->step,
        .epoch = seen->course->state->epoch,
        .batch = station->deal.index,
        .stream = seen->device->stream,
        .parameters = station->parameters,
        .is_catching_up = seen->hooks.company == COMPANY_CATCHING_UP,
    };
}

size_t troupe_guest_offset(size_t tensor)
{
    return seen->station->plan.layout.tensors[tensor].offset;
}

static void describe_samples(struct order order, struct range positions, struct stint_view *out)
{
    out->position = order.lane.first + positions.first;
    out->count = positions.count;
    out->samples = memory_resize(out->samples, (positions.count + 1) * sizeof *out->samples);
    for (size_t i = 0; i < positions.count; i++)
        out->samples[i] = (int64_t)order_sample(order, positions.first + i);
}

void troupe_guest_stint(troupe_pass *pass, struct stint_view *out)
{
    const struct deal *deal = &seen->station->deal;
    out->is_training = deal->data == &seen->workload.train;
    if (pass) {
        describe_samples(pass_of(pass)->order, pass_of(pass)->positions, out);
        out->weight = pass_of(pass)->row_weight;
        out->score = pass_of(pass)->score;
        return;
    }

    struct stint first = deal->count > 0 ? deal->stints[0] : (struct stint){0};
    struct order order =
        order_of_epoch(deal->data, first.lane, seen->workload.job, seen->course->state->epoch);
    order.is_shuffled &= out->is_training;
    describe_samples(order, first.positions, out);
}

const char *troupe_guest_figure(size_t index, double *value)
{
    if (index >= seen->course->state->n_metrics)
        return NULL;
    *value = seen->course->state->metrics[index]->value;
    return seen->course->state->metrics[index]->name;
}
