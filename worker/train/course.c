#include "worker/train/course.h"

#include "base/clock.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <string.h>

Course *course_create(const struct workload *workload, const TrainerState *stored)
{
    size_t tensors = workload->model.tensor_count;
    Course *course = message_create(&course__descriptor);
    course->checkpointed = -1;
    course->users = memory_new(tensors, sizeof *course->users);
    course->n_users = tensors;

    TrainerState *state = course->state =
        stored ? message_copy(stored) : message_create(&trainer_state__descriptor);
    while (state->n_tensor_steps < tensors)
        *MESSAGE_APPEND(state, tensor_steps) = 0;
    for (size_t i = 0; i < state->n_metrics; i++)
        state->metrics[i]->tick = 0;
    return course;
}

size_t course_batch(const Course *course, const struct plan *plan, int64_t step)
{
    return (size_t)(step - 1 - course->state->epoch * plan->steps_per_epoch);
}

static bool has_steps_left(const TrainerState *state, const struct plan *plan)
{
    return !state->is_stopping && state->step < plan->total_steps;
}

static enum stage between_epochs(TrainerState *state, const struct plan *plan)
{
    if (state->is_epoch_open)
        return STAGE_EPOCH_START;
    if (!has_steps_left(state, plan))
        return STAGE_SAVE;

    state->epoch = state->step / plan->steps_per_epoch;
    if (state->step % plan->steps_per_epoch == 0)
        state->n_epoch_losses = 0;
    return STAGE_EPOCH_START;
}

static enum stage between_steps(const Course *course, const struct plan *plan)
{
    int64_t taken = (int64_t)course_batch(course, plan, course->state->step + 1);
    if (taken < plan->steps_per_epoch && has_steps_left(course->state, plan))
        return STAGE_STEP;
    return taken > 0 ? STAGE_JOIN_POST : STAGE_EPOCH_END;
}

static enum stage stage_after(Course *course, const struct plan *plan)
{
    TrainerState *state = course->state;
    int64_t every = plan->workload->job->checkpoint->every_steps;
    switch ((enum stage)course->stage) {
    case STAGE_MEMBERSHIP: /* a job with no steps only validates */
        return plan->steps_per_epoch == 0 ? STAGE_VALIDATION_START : STAGE_FIT_START;
    case STAGE_VALIDATION_END:
        return plan->steps_per_epoch == 0 ? STAGE_TEARDOWN : STAGE_EPOCH_END;
    case STAGE_TRAIN_START:
        return between_epochs(state, plan);
    case STAGE_EPOCH_START:
        state->is_epoch_open = true;
        return between_steps(course, plan);
    case STAGE_BATCH_END:
        course->wants_checkpoint |= every > 0 && state->step % every == 0;
        return between_steps(course, plan);
    case STAGE_JOIN_POST:
        return plan->workload->val.samples > 0 ? STAGE_VALIDATION_START : STAGE_EPOCH_END;
    case STAGE_EPOCH_END:
        state->is_epoch_open = false;
        course->wants_checkpoint |= every == 0;
        return between_epochs(state, plan);
    default:
        return course->stage + 1;
    }
}

void course_advance(Course *course, const struct plan *plan)
{
    course->stage = stage_after(course, plan);
    course->callback = 0;
}

bool course_is_at_rest(const Course *course)
{
    bool is_between_epochs =
        course->stage == STAGE_EPOCH_START || course->stage == STAGE_SAVE || course->stage == STAGE_TEARDOWN;
    return course->stage == STAGE_STEP || (is_between_epochs && course->callback == 0);
}

double course_rate(const Course *course, const JobSpec *job)
{
    return course->state->rate_case ? course->state->learning_rate : job->optimizer->lr;
}

const Metric *course_metric(const Course *course, const char *name)
{
    for (size_t i = 0; i < course->state->n_metrics; i++)
        if (strcmp(course->state->metrics[i]->name, name) == 0)
            return course->state->metrics[i];
    return NULL;
}

Metric *course_set_metric(Course *course, const char *name, double value, int64_t step)
{
    Metric *metric = (Metric *)course_metric(course, name);
    if (!metric) {
        metric = *MESSAGE_APPEND(course->state, metrics) = message_create(&metric__descriptor);
        metric->name = string_copy(name);
    } else if (metric->step != step) {
        metric->is_frequent = metric->step == step - 1;
    }

    metric->value = value;
    metric->step = step;
    metric->tick = course->ticks + 1;
    return metric;
}

void course_add_record(Course *course, Record *record)
{
    TrainerState *state = course->state;
    uint64_t first = (uint64_t)state->step << OUTPUT_RECORD_STEP_SHIFT | 1;
    record->number = state->next_record > first ? state->next_record : first;
    record->time = clock_unix_microseconds();
    state->next_record = record->number + 1;
    *MESSAGE_APPEND(course, records) = message_copy(record);
}

void course_forget_records(Course *course, uint64_t below)
{
    size_t count = 0;
    while (count < course->n_records && course->records[count]->number < below)
        message_free(course->records[count++]);
    course->n_records -= count;
    if (count > 0)
        memmove(course->records, course->records + count, course->n_records * sizeof *course->records);
}

enum status course_check_end(const TrainerState *stored, int64_t total_steps, struct error *err)
{
    if (stored->step <= total_steps)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "the checkpoint is of step %" PRId64 ", and the job ends at step %" PRId64
                     "; " COURSE_END_ADVICE,
                     stored->step, total_steps);
}
