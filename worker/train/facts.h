/* Facts about a job as one process loaded it, for comparing with a checkpoint's or with another worker's. */
#pragma once

#include "rpc/proto/course.pb-c.h"
#include "worker/train/workload.h"

/* Replaces the facts of the course, and those of its state. It reads up to 64 MiB of each data file. */
void facts_gather(const struct workload *workload, Course *course);

/* Appends "<name> is a <here>, but b <there>" for each difference, up to a few. Returns whether there is
 * none. */
bool facts_compare(Fact *const *ours, size_t count, Fact *const *theirs, size_t their_count,
                   const char *there, struct text *out);

/* Refuses a checkpoint of another model, or of other data. */
enum status facts_check_stored(const Course *ours, const struct checkpoint *checkpoint, struct error *err);
