#include "worker/train/deal.h"

#include "base/memory.h"
#include "rpc/job/job.h"

#include <stdlib.h>
#include <string.h>

struct cutting {
    const struct plan *plan;
    const struct dataset *data;
    size_t index;
    bool is_by_file;
    size_t pieces, samples, active; /* `active` counts the pieces that have any */
};

static struct range batch_of_lane(const struct cutting *cutting, size_t lane)
{
    size_t size = cutting->plan->batch_size / cutting->data->lane_count;
    return range_overlap((struct range){cutting->index * size, size},
                         (struct range){0, cutting->data->lanes[lane].count});
}

static struct range piece_of(const struct cutting *cutting, size_t piece)
{
    struct range batch = batch_of_lane(cutting, cutting->is_by_file ? piece : 0);
    size_t size = cutting->plan->micro_batch_size;
    if (cutting->is_by_file)
        return batch;
    if (cutting->plan->is_exact)
        return range_overlap(batch, (struct range){batch.first + piece * size, size});

    struct range share = range_split(batch.count, piece, cutting->pieces);
    return (struct range){batch.first + share.first, share.count};
}

static float weight_in(const struct cutting *cutting, struct range piece)
{
    const char *divisor = cutting->plan->workload->job->join->divide_by;
    if (!cutting->is_by_file || strcmp(divisor, "samples") == 0)
        return 1 / (float)cutting->samples;
    return 1 / (float)(piece.count *
                       (strcmp(divisor, "initial_world_size") == 0 ? cutting->pieces : cutting->active));
}

static void take_piece(struct deal *deal, const struct cutting *cutting, size_t piece)
{
    struct range all = piece_of(cutting, piece);
    size_t size = cutting->plan->micro_batch_size;
    deal->samples += all.count;

    for (size_t done = 0; done < all.count; done += size) {
        if (deal->count == deal->capacity) {
            deal->capacity = 2 * deal->capacity + 1;
            deal->stints = memory_resize(deal->stints, deal->capacity * sizeof *deal->stints);
        }
        deal->stints[deal->count++] = (struct stint){
            .lane = cutting->is_by_file ? piece : 0,
            .positions = {all.first + done, size_min(size, all.count - done)},
            .weight = weight_in(cutting, all),
            .score = cutting->plan->is_exact ? piece : 0,
        };
    }
}

size_t deal_scores(const struct plan *plan)
{
    size_t samples = size_max(plan->workload->train.samples, plan->workload->val.samples);
    return plan->is_exact ? divide_up(size_min(plan->batch_size, samples), plan->micro_batch_size) : 1;
}

void deal_batch(struct deal *deal, const struct plan *plan, const struct dataset *data, size_t index,
                size_t rank)
{
    struct cutting cutting = {plan, data, index,
                              .is_by_file =
                                  data == &plan->workload->train && job_is_by_file(plan->workload->job)};
    cutting.pieces = cutting.is_by_file ? data->lane_count
                     : plan->is_exact   ? deal_scores(plan)
                                        : plan->world_size;
    *deal =
        (struct deal){data, index, .stints = deal->stints, .capacity = deal->capacity, .dry_lane = SIZE_MAX};

    for (size_t worker = 0; worker < plan->world_size; worker++) {
        size_t stints = 0;
        for (size_t piece = worker; piece < cutting.pieces; piece += plan->world_size) {
            size_t samples = piece_of(&cutting, piece).count;
            stints += divide_up(samples, plan->micro_batch_size);
            cutting.samples += samples;
            cutting.active += samples > 0;
            if (samples == 0 && cutting.is_by_file)
                deal->dry_lane = size_min(deal->dry_lane, piece);
        }
        deal->most_stints = size_max(deal->most_stints, stints);
    }

    for (size_t piece = rank; piece < cutting.pieces; piece += plan->world_size)
        take_piece(deal, &cutting, piece);
}

void deal_free(struct deal *deal)
{
    free(deal->stints);
    *deal = (struct deal){0};
}
