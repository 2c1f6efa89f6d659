/* Workers write their parts of a checkpoint into a draft. When all have, it gets its manifest and its name.
 */
#include "base/fault.h"
#include "base/file.h"
#include "rpc/job/manifest.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct draft {
    CheckpointPart *whole;
    uint32_t parts; /* that have come */
};

char *checkpoints_folder(const struct job *job)
{
    const CheckpointSpec *spec = job->submission->spec->checkpoint;
    char *folder =
        spec && *spec->dir ? string_copy(spec->dir) : path_join(job->results.folder, OUTPUT_CHECKPOINTS);
    char *absolute = path_absolute(folder);
    free(folder);
    return absolute;
}

/* A job that resumed in checkpoint.dir may find later ones there, which are not of its own course. */
int64_t *checkpoints_list(const struct job *job, size_t *count)
{
    char *folder = checkpoints_folder(job);
    size_t all;
    int64_t *steps = output_list_checkpoints(folder, &all);
    *count = 0;
    for (size_t i = 0; job->results.cursor.formed && i < all; i++)
        if (steps[i] <= results_step(&job->results))
            steps[(*count)++] = steps[i];
    free(folder);
    return steps;
}

/* It loses its name first, so that a crash leaves none that is half there. */
static void remove_checkpoint(const char *folder, int64_t step)
{
    char *path = output_checkpoint(folder, step), *doomed = output_checkpoint_draft(folder, step, 0);
    if (rename(path, doomed) == 0)
        path_remove(doomed);
    free(doomed);
    free(path);
}

static enum status commit(const struct job *job, const CheckpointPart *whole, struct error *err)
{
    char *folder = checkpoints_folder(job), *path = output_checkpoint(folder, whole->step);
    char *draft = output_checkpoint_draft(folder, whole->step, whole->generation);
    enum status status = manifest_write(draft, whole, err);
    FAULT_POINT("checkpoint-manifest");
    if (status == STATUS_OK)
        status = folder_sync(draft, err);
    if (status == STATUS_OK)
        remove_checkpoint(folder, whole->step);
    if (status == STATUS_OK && rename(draft, path) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (status == STATUS_OK)
        status = folder_sync(folder, err);

    size_t count = 0;
    int64_t *steps = status == STATUS_OK ? checkpoints_list(job, &count) : NULL;
    for (size_t i = (size_t)job->submission->spec->checkpoint->keep; i < count; i++)
        remove_checkpoint(folder, steps[i]);
    free(steps);
    free(draft);
    free(path);
    free(folder);
    return status;
}

static struct draft *draft_for(struct job *job, const CheckpointPart *part)
{
    for (struct draft *draft = job->drafts; job->drafts && draft < job->drafts + job->draft_count; draft++)
        if (draft->whole->step == part->step && draft->whole->generation == part->generation)
            return draft;

    struct draft *draft = APPEND(job->drafts, job->draft_count);
    draft->whole = message_create(&checkpoint_part__descriptor);
    draft->whole->step = part->step;
    draft->whole->generation = part->generation;
    return draft;
}

/* Returns whether it was new. */
static bool add_part(struct draft *draft, const CheckpointPart *part)
{
    for (size_t i = 0; i < draft->whole->n_files; i++)
        if (strcmp(draft->whole->files[i]->name, part->files[0]->name) == 0)
            return false;
    for (size_t i = 0; i < part->n_files; i++)
        *APPEND(draft->whole->files, draft->whole->n_files) = message_copy(part->files[i]);
    return true;
}

void checkpoints_take_part(struct scheduler *scheduler, struct job *job, const CheckpointPart *part)
{
    struct error err;
    if (*part->error)
        job_wrote(scheduler, job,
                  error_set(&err, STATUS_FAILED, "the checkpoint of step %lld: %s", (long long)part->step,
                            part->error),
                  &err);
    if (job->fault || part->n_files == 0)
        return;

    struct draft *draft = draft_for(job, part);
    draft->parts += add_part(draft, part);
    if (draft->parts < part->parts)
        return;

    PointRecord point = POINT_RECORD__INIT;
    point.step = part->step;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_CHECKPOINT;
    record.checkpoint = &point;
    if (job_wrote(scheduler, job, commit(job, draft->whole, &err), &err))
        job_record(scheduler, job, (Record *[]){&record}, 1);
    message_free(draft->whole);
    *draft = job->drafts[--job->draft_count];
}

void checkpoints_forget_drafts(struct job *job)
{
    for (size_t i = 0; i < job->draft_count; i++)
        message_free(job->drafts[i].whole);
    free(job->drafts);
    job->drafts = NULL;
    job->draft_count = 0;
}

void checkpoints_remove_drafts(const struct job *job)
{
    if (job->submission->kind != JOB_KIND__TRAINING)
        return;

    char *folder = checkpoints_folder(job);
    output_remove_drafts(folder);
    free(folder);
}
