#include "worker/data/batching.h"

#include "rpc/job/job.h"

static void count_steps(struct batching *batching)
{
    const struct dataset *train = batching->train;
    const TrainerSpec *trainer = batching->job->trainer;
    size_t longest = 0;
    for (size_t lane = 0; lane < train->lane_count; lane++)
        longest = size_max(longest, train->lanes[lane].count);
    batching->steps_per_epoch =
        (int64_t)divide_up(longest, batching->batch_size / size_max(1, train->lane_count));

    if (!trainer->max_epochs ||
        __builtin_mul_overflow(trainer->max_epochs, batching->steps_per_epoch, &batching->total_steps))
        batching->total_steps = INT64_MAX;
    if (trainer->max_steps && trainer->max_steps < batching->total_steps)
        batching->total_steps = trainer->max_steps;
}

struct batching batching_make(const JobSpec *job, const struct dataset *train, const struct dataset *val,
                              size_t world_size)
{
    const TrainerSpec *trainer = job->trainer;
    struct batching batching = {job, train, world_size, .batch_size = (size_t)trainer->batch_size};
    size_t samples = size_max(train->samples, val->samples), largest = size_min(batching.batch_size, samples);
    size_t parts = trainer->exact ? 1 : job_is_by_file(job) ? job_lanes(job) : world_size;

    batching.micro_batch_size =
        job_is_by_file(job) ? size_min(batching.batch_size / parts, samples) : divide_up(largest, parts);
    if (trainer->micro_batch_size)
        batching.micro_batch_size = size_min(batching.micro_batch_size, (size_t)trainer->micro_batch_size);
    batching.score_count = trainer->exact && largest > 0 ? divide_up(largest, batching.micro_batch_size) : 1;
    count_steps(&batching);
    return batching;
}
