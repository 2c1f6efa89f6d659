#include "worker/data/assignment.h"

#include "base/memory.h"
#include "rpc/job/job.h"

#include <stdlib.h>
#include <string.h>

struct split {
    const struct batching *batching;
    const struct dataset *data;
    size_t index;
    bool is_by_file;
    size_t pieces, samples, active; /* `active` counts the pieces that have any */
};

static struct range batch_of_lane(const struct split *split, size_t lane)
{
    size_t size = split->batching->batch_size / split->data->lane_count;
    return range_overlap((struct range){split->index * size, size},
                         (struct range){0, split->data->lanes[lane].count});
}

static struct range piece_of(const struct split *split, size_t piece)
{
    struct range batch = batch_of_lane(split, split->is_by_file ? piece : 0);
    size_t size = split->batching->micro_batch_size;
    if (split->is_by_file)
        return batch;
    if (split->batching->job->trainer->exact)
        return range_overlap(batch, (struct range){batch.first + piece * size, size});

    struct range share = range_split(batch.count, piece, split->pieces);
    return (struct range){batch.first + share.first, share.count};
}

static float weight_in(const struct split *split, struct range piece)
{
    const char *divisor = split->batching->job->join->divide_by;
    if (!split->is_by_file || strcmp(divisor, "samples") == 0)
        return 1 / (float)split->samples;
    return 1 / (float)(piece.count *
                       (strcmp(divisor, "initial_world_size") == 0 ? split->pieces : split->active));
}

static void take_piece(struct assignment *assignment, const struct split *split, size_t piece)
{
    struct range all = piece_of(split, piece);
    size_t size = split->batching->micro_batch_size;
    assignment->samples += all.count;

    for (size_t done = 0; done < all.count; done += size) {
        if (assignment->count == assignment->capacity) {
            assignment->capacity = 2 * assignment->capacity + 1;
            assignment->micro_batches = memory_resize(
                assignment->micro_batches, assignment->capacity * sizeof *assignment->micro_batches);
        }
        assignment->micro_batches[assignment->count++] = (struct micro_batch){
            .lane = split->is_by_file ? piece : 0,
            .positions = {all.first + done, size_min(size, all.count - done)},
            .weight = weight_in(split, all),
            .score = split->batching->job->trainer->exact ? piece : 0,
        };
    }
}

void assignment_make(struct assignment *assignment, const struct batching *batching,
                     const struct dataset *data, size_t index, size_t rank)
{
    struct split split = {batching, data, index,
                          .is_by_file = data == batching->train && job_is_by_file(batching->job)};
    split.pieces = split.is_by_file                ? data->lane_count
                   : batching->job->trainer->exact ? batching->score_count
                                                   : batching->world_size;
    *assignment = (struct assignment){data, index, .micro_batches = assignment->micro_batches,
                                      .capacity = assignment->capacity, .exhausted_lane = SIZE_MAX};

    for (size_t worker = 0; worker < batching->world_size; worker++) {
        size_t passes = 0;
        for (size_t piece = worker; piece < split.pieces; piece += batching->world_size) {
            size_t samples = piece_of(&split, piece).count;
            passes += divide_up(samples, batching->micro_batch_size);
            split.samples += samples;
            split.active += samples > 0;
            if (samples == 0 && split.is_by_file)
                assignment->exhausted_lane = size_min(assignment->exhausted_lane, piece);
        }
        assignment->most_passes = size_max(assignment->most_passes, passes);
    }

    for (size_t piece = rank; piece < split.pieces; piece += batching->world_size)
        take_piece(assignment, &split, piece);
}

void assignment_free(struct assignment *assignment)
{
    free(assignment->micro_batches);
    *assignment = (struct assignment){0};
}
