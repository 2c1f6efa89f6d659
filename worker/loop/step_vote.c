#include "worker/loop/step_vote.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum { SCORE_LENGTH = sizeof(struct score) / sizeof(double) };

enum status step_vote_open(struct step_vote *vote, const struct sharding *sharding, size_t score_count,
                           struct device *device, struct error *err)
{
    size_t host_count = sizeof(struct step_counts) / sizeof(double) + sharding->tensors.count;
    size_t bins = sharding->is_exact ? SQUARES_BINS : 1,
           count = host_count + bins + SCORE_LENGTH * score_count;
    struct step_counts *counts = memory_new(count, sizeof(double));
    *vote = (struct step_vote){
        .arena = {.device = device},
        .ballot = {"the vote", (void *)counts, count, &counts->stops, .host_count = host_count},
        .bins = bins,
        .score_count = score_count,
        .ours = memory_new(host_count, sizeof(double)),
        .counts = counts,
    };

    enum status status =
        device_arena_allocate(&vote->arena, (count - host_count) * sizeof(double), &vote->squares, err);
    if (status == STATUS_OK) {
        vote->ballot.on_device = vote->squares;
        vote->scores = (void *)(vote->squares + bins);
    }
    return status;
}

void step_vote_close(struct step_vote *vote)
{
    device_arena_release(&vote->arena);
    free(vote->ours);
    free(vote->ballot.values);
    *vote = (struct step_vote){0};
}

/* In a fixed order, so that in exact mode the totals do not depend on the workers. */
static void add_up(struct step_vote *vote)
{
    const double *sums = vote->ballot.values + vote->ballot.host_count;
    vote->squared_norm = 0;
    for (size_t bin = 0; bin < vote->bins; bin++)
        vote->squared_norm += *sums++;

    vote->score = (struct score){0};
    for (size_t i = 0; i < vote->score_count; i++, sums += SCORE_LENGTH) {
        vote->score.loss += sums[0];
        vote->score.correct += sums[1];
    }
}

enum status step_vote_hold(struct step_vote *vote, struct elastic *engine, struct error *err)
{
    const struct ballot *ballot = &vote->ballot;
    memcpy(ballot->values, vote->ours, ballot->host_count * sizeof(double));
    memset(vote->ours, 0, ballot->host_count * sizeof(double));
    enum status status = elastic_vote(engine, STATUS_OK, ballot, err);
    if (status != STATUS_OK)
        return status;

    struct device *device = vote->arena.device;
    device->ops->zero(device, vote->squares, (ballot->count - ballot->host_count) * sizeof(double));
    add_up(vote);
    return STATUS_OK;
}
