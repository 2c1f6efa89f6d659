/* Lets a run go on in its results folder when Slurm starts its batch script again. The folder has a record of
 * which line of which Slurm job it belongs to, in .troupe/slurm.json. */
#pragma once

#include "cli/slurm.h"
#include "rpc/client/watch.h"

enum attempt_end { ATTEMPT_UNFINISHED, ATTEMPT_INTERRUPTED, ATTEMPT_SUCCEEDED };

/* One start of the run. */
struct attempt {
    bool continues; /* an earlier start made the folder */
    bool has_succeeded;
    uint64_t identity; /* the job's, at every start */

    uint64_t job_digest;
    int64_t checkpoints; /* how many the run had taken before it */
    int64_t losses;      /* the starts in a row before it that were cut off with no new checkpoint */
};

/* With no *folder, sets it to that of an earlier start, if there is one. The caller frees it. Fails if the
 * run must not go on there. */
enum status attempt_prepare(const struct slurm *slurm, const JobSpec *job, char **folder, struct attempt *out,
                            struct error *err);

/* Has the watch begin after what earlier starts have shown. The caller frees its offsets. */
enum status attempt_skip_output(const char *folder, struct watching *watching, struct error *err);

/* Before the job starts, and once it has ended. */
enum status attempt_record(const struct slurm *slurm, const struct attempt *attempt, const char *folder,
                           enum attempt_end end, struct error *err);
