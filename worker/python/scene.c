/* What a guest sees of the built-in loop. */
#include "worker/loop/executor.h"
#include "worker/loop/fit_loop.h"

void troupe_guest_look(struct scene *out)
{
    const struct fit_loop *loop = executor_loop();
    const struct replica *replica = elastic_replica(loop->view.engine);
    *out = (struct scene){
        .generation = replica->group.generation,
        .rank = replica->group.rank,
        .world_size = replica->group.world_size,
        .step = loop->view.run->state->step,
        .epoch = loop->view.run->state->epoch,
        .batch = loop->compute.assignment.index,
        .stream = loop->view.device->stream,
        .parameters = replica->store.parameters,
        .is_catching_up = loop->callbacks.call.scope == SCOPE_CATCHING_UP,
    };
}

size_t troupe_guest_offset(size_t tensor)
{
    return elastic_replica(executor_loop()->view.engine)->partition.layout.placements[tensor].offset;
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
    const struct fit_loop *loop = executor_loop();
    const struct assignment *assignment = &loop->compute.assignment;
    out->is_training = assignment->data == &loop->workload.train;
    if (pass) {
        describe_samples(pass_of(pass)->order, pass_of(pass)->positions, out);
        out->weight = pass_of(pass)->row_weight;
        out->score = pass_of(pass)->score;
        return;
    }

    struct micro_batch first = assignment->count > 0 ? assignment->micro_batches[0] : (struct micro_batch){0};
    struct order order =
        order_of_epoch(assignment->data, first.lane, loop->workload.job, loop->view.run->state->epoch);
    order.is_shuffled &= out->is_training;
    describe_samples(order, first.positions, out);
}

const char *troupe_guest_figure(size_t index, double *value)
{
    const TrainerState *state = executor_loop()->view.run->state;
    if (index >= state->n_metrics)
        return NULL;
    *value = state->metrics[index]->value;
    return state->metrics[index]->name;
}
