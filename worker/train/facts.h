/* Facts about a job as one process loaded it, for comparing with a checkpoint's or with another worker's. */
#pragma once

#include "rpc/proto/course.pb-c.h"
#include "worker/train/workload.h"

/* Replaces the facts of the course, and those of its state. It reads all the data. */
void facts_gather(const struct workload *workload, Course *course);

/* Appends "<name> is a <here>, but b <there>" for each difference, up to a few. Returns whether there is
 * none. */
bool facts_compare(Fact *const *ours, size_t count, Fact *const *theirs, size_t their_count,
                   const char *there, struct text *out);

/* Refuses a checkpoint of another model, or of other data unless the job asks for that. */
enum status facts_check_stored(const JobSpec *job, const Course *ours, const struct checkpoint *checkpoint,
                               struct error *err);
bool facts_have_same_data(const Course *ours, const TrainerState *stored);

/* For the scheduler to remember, in case no worker is left that does. The caller frees it. */
char *facts_describe_data(const Course *ours);

/* `first` is what it remembers, or empty. */
enum status facts_check_data(const struct workload *workload, const Course *ours, const char *first,
                             struct error *err);
