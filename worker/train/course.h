/* The course: where training stands, as every worker knows it. It changes only once a stage's last collective
 * has succeeded, so after a failure the survivors' courses are at most one collective apart, and any stage
 * can be run again from its start. */
#pragma once

#include "rpc/proto/course.pb-c.h"
#include "worker/train/plan.h"

/* In the order of <troupe/callback.h>. */
enum stage {
    STAGE_SETUP,
    STAGE_LOAD,
    STAGE_MEMBERSHIP,
    STAGE_FIT_START,
    STAGE_TRAIN_START,
    STAGE_EPOCH_START,
    STAGE_STEP,
    STAGE_BATCH_END,
    STAGE_JOIN_POST,
    STAGE_VALIDATION_START,
    STAGE_VALIDATION_EPOCH_START,
    STAGE_VALIDATION,
    STAGE_VALIDATION_EPOCH_END,
    STAGE_VALIDATION_END,
    STAGE_EPOCH_END,
    STAGE_SAVE,
    STAGE_TRAIN_END,
    STAGE_FIT_END,
    STAGE_TEARDOWN,
    STAGE_DONE,
};

/* At the start of a job, or with `stored` at that of a checkpoint. The caller calls message_free. */
Course *course_create(const struct workload *workload, const TrainerState *stored);

/* Goes on to the next stage. */
void course_advance(Course *course, const struct plan *plan);

/* Whether a checkpoint taken here would be of a whole step, and of a whole epoch if that step ends one. */
bool course_is_at_rest(const Course *course);

/* The place of a step in the current epoch, from 0. */
size_t course_batch(const Course *course, const struct plan *plan, int64_t step);

double course_rate(const Course *course, const JobSpec *job);

/* The latest value of a metric; NULL if it has had none. */
const Metric *course_metric(const Course *course, const char *name);
Metric *course_set_metric(Course *course, const char *name, double value, int64_t step);

/* Numbers the record, and keeps a copy until course_forget_records passes it. */
void course_add_record(Course *course, Record *record);
void course_forget_records(Course *course, uint64_t below);

#define COURSE_END_ADVICE "to train on, raise trainer.max_epochs or trainer.max_steps"

/* Refuses a checkpoint from past the job's end, whose weights are not those that the job asks for. */
enum status course_check_end(const TrainerState *stored, int64_t total_steps, struct error *err);
