#include "worker/train/vote.h"

#include "base/memory.h"
#include "worker/train/deal.h"

#include <stdlib.h>
#include <string.h>

enum { SCORE_LENGTH = sizeof(struct score) / sizeof(double) };

static size_t length_of(const struct vote *vote)
{
    return vote->ballot_length + vote->bins + SCORE_LENGTH * vote->score_count;
}

enum status vote_open(struct vote *vote, const struct plan *plan, struct device *device,
                      struct collective *group, struct error *err)
{
    *vote = (struct vote){
        .pool = {.device = device},
        .group = group,
        .ballot_length = sizeof(struct ballot) / sizeof(double) + plan->workload->model.tensor_count,
        .bins = plan->is_exact ? SQUARES_BINS : 1,
        .score_count = deal_scores(plan),
    };
    vote->cast = memory_new(1, vote->ballot_length * sizeof(double));
    vote->tally = memory_new(1, length_of(vote) * sizeof(double));

    enum status status = pool_allocate(&vote->pool, length_of(vote) * sizeof(double), &vote->on_device, err);
    if (status == STATUS_OK) {
        vote->squares = vote->on_device + vote->ballot_length;
        vote->scores = (void *)(vote->squares + vote->bins);
    }
    return status;
}

void vote_close(struct vote *vote)
{
    pool_release(&vote->pool);
    free(vote->cast);
    free(vote->tally);
    *vote = (struct vote){0};
}

static void count_up(struct vote *vote)
{
    const double *sums = (const double *)(void *)vote->tally + vote->ballot_length;
    vote->squared_norm = 0;
    for (size_t bin = 0; bin < vote->bins; bin++)
        vote->squared_norm += *sums++;

    vote->score = (struct score){0};
    for (size_t i = 0; i < vote->score_count; i++, sums += SCORE_LENGTH) {
        vote->score.loss += sums[0];
        vote->score.correct += sums[1];
    }
}

enum status vote_hold(struct vote *vote, struct error *err)
{
    struct device *device = vote->pool.device;
    size_t length = length_of(vote);
    device_upload(device, vote->on_device, vote->cast, vote->ballot_length * sizeof(double));
    memset(vote->cast, 0, vote->ballot_length * sizeof(double));

    struct operation sum = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, vote->on_device, .count = length,
                            .purpose = "the vote"};
    enum status status = collective_run(vote->group, &sum, err);
    if (status == STATUS_OK)
        status = device->ops->download(device, vote->tally, vote->on_device, length * sizeof(double), err);
    device->ops->zero(device, vote->squares, (length - vote->ballot_length) * sizeof(double));
    count_up(vote);
    return status;
}
