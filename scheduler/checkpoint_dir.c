/* Where a job's checkpoints lie, and how it comes to have that folder to itself. Every checkpoint there is
 * the job's own, or one that it resumes from. */
#include "base/file.h"
#include "rpc/job/manifest.h"
#include "rpc/proto/message.h"
#include "scheduler/driver.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define DIR_LINK \
    OUTPUT_PRIVATE "/checkpoint-dir" /* in the results, for whoever resumes the job by its id \
                                      */

static const char *dir_of(const Submission *submission)
{
    return submission->kind == JOB_KIND__TRAINING ? submission->spec->checkpoint->dir : "";
}

char *checkpoints_folder(const struct job *job)
{
    const char *dir = dir_of(job->submission);
    char *folder = *dir ? string_copy(dir) : path_join(job->results.folder, OUTPUT_CHECKPOINTS);
    char *absolute = path_absolute(folder);
    free(folder);
    return absolute;
}

/* On the checkpoints' own file system, so that each can have a hard link. */
char *checkpoints_saved_weights(const struct job *job)
{
    const char *dir = dir_of(job->submission);
    return *dir ? path_join(dir, "." OUTPUT_SAVED_WEIGHTS)
                : path_join(job->results.folder, OUTPUT_PRIVATE "/" OUTPUT_SAVED_WEIGHTS);
}

bool checkpoint_is_whole(const char *path)
{
    struct error ignored;
    CheckpointPart *whole;
    bool is_whole = manifest_read(path, &whole, &ignored) == STATUS_OK &&
                    manifest_check_files(path, whole, &ignored) == STATUS_OK;
    message_free(whole);
    return is_whole;
}

struct phrase checkpoints_claim_of(const Submission *submission)
{
    struct phrase claim = {""};
    if (*dir_of(submission))
        snprintf(claim.string, sizeof claim.string, "%016" PRIx64 "\n", submission->identity);
    return claim;
}

enum status checkpoints_check_claim(const struct job *job, struct error *err)
{
    const char *dir = dir_of(job->submission);
    return output_has_claim(dir, checkpoints_claim_of(job->submission).string)
               ? STATUS_OK
               : error_set(err, STATUS_FAILED, "checkpoint.dir: %s has been taken by another job, or is gone",
                           dir);
}

static enum status write_claim(int fd, const char *path, const Submission *submission, struct error *err)
{
    struct phrase claim = checkpoints_claim_of(submission);
    if (ftruncate(fd, 0) != 0)
        return error_set_errno(err, STATUS_FAILED, "write %s", path);
    enum status status = file_write(fd, path, claim.string, strlen(claim.string), err);
    return status == STATUS_OK && fsync(fd) != 0 ? error_set_errno(err, STATUS_FAILED, "write %s", path)
                                                 : status;
}

/* The lock keeps out other jobs while we live, and the claim tells us whether one came while we did not. */
enum status checkpoints_claim(const Submission *submission, bool is_new, int *lock, struct error *err)
{
    const char *dir = dir_of(submission);
    *lock = -1;
    if (!*dir)
        return STATUS_OK;

    char *path = path_join(dir, OUTPUT_CLAIM);
    enum status status = folder_create_private(dir, err);
    if (status == STATUS_OK && (*lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) < 0)
        status = error_set_errno(err, STATUS_INVALID, "write %s", path);
    if (status == STATUS_OK && flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        status =
            error_set(err, STATUS_INVALID, "%s is in use by another job; give each a folder of its own", dir);
    if (status == STATUS_OK && (is_new || !submission->identity))
        status = write_claim(*lock, path, submission, err);
    if (status == STATUS_OK && is_new)
        folder_remove_matching(dir, "@(" OUTPUT_DRAFT_GLOB "|." OUTPUT_SAVED_WEIGHTS ")");

    if (status != STATUS_OK && *lock >= 0) {
        close(*lock);
        *lock = -1;
    }
    free(path);
    return status == STATUS_OK ? status : error_wrap(err, status, "checkpoint.dir");
}

static char *folder_of_ended_job(const struct scheduler *scheduler, uint32_t id)
{
    char *results = job_folder(scheduler, id);
    char *folder = path_join(results, folder_holds(results, DIR_LINK) ? DIR_LINK : OUTPUT_CHECKPOINTS);
    free(results);
    return folder;
}

/* -1 if none is whole. */
static int64_t newest_step(const char *folder)
{
    size_t count;
    int64_t *steps = output_list_checkpoints(folder, &count), newest = -1;
    for (size_t i = 0; newest < 0 && i < count; i++) {
        char *path = output_checkpoint(folder, steps[i]);
        newest = checkpoint_is_whole(path) ? steps[i] : -1;
        free(path);
    }
    free(steps);
    return newest;
}

enum status checkpoints_admit(const struct scheduler *scheduler, JobSpec *spec, struct error *err)
{
    const char *dir = spec->checkpoint->dir;
    bool resumes_there = spec->resumed_case == JOB_SPEC__RESUMED_RESUMED_STEP;
    if (spec->resumed_job) {
        char *folder = folder_of_ended_job(scheduler, spec->resumed_job);
        spec->resumed_case = JOB_SPEC__RESUMED_RESUMED_STEP;
        spec->resumed_step = newest_step(folder);
        resumes_there = paths_are_one(folder, dir);
        free(folder);
        if (spec->resumed_step < 0)
            return error_set(err, STATUS_INVALID, "--resume: job %u has no checkpoint that is whole",
                             spec->resumed_job);
    }

    if (*dir && !resumes_there && folder_count(dir, "step-+([0-9])") > 0)
        return error_set(err, STATUS_INVALID,
                         "checkpoint.dir: %s holds an earlier run's checkpoints; "
                         "go on from them with --resume, or choose another",
                         dir);
    return STATUS_OK;
}

static bool is_no_checkpoint(void *context, const char *name, const struct stat *info)
{
    (void)context, (void)info;
    return strncmp(name, "step-", strlen("step-")) != 0;
}

enum status checkpoints_open(const struct scheduler *scheduler, const struct job *job, struct error *err)
{
    const char *dir = dir_of(job->submission);
    char *link = path_join(job->results.folder, DIR_LINK), *ours = checkpoints_folder(job);
    enum status status = STATUS_OK;
    if (*dir && !scheduler->private_results && path_prepare(link, err) == STATUS_OK &&
        symlink(dir, link) != 0 && errno != EEXIST)
        status = error_set_errno(err, STATUS_FAILED, "write %s", link);

    uint32_t earlier = job->submission->spec->resumed_job;
    char *theirs = earlier ? folder_of_ended_job(scheduler, earlier) : NULL;
    if (status == STATUS_OK && theirs && !paths_are_one(theirs, ours))
        status = tree_link(theirs, ours, is_no_checkpoint, NULL, err);
    free(theirs);
    free(ours);
    free(link);
    return status;
}
