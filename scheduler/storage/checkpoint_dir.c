#include "scheduler/storage/checkpoint_dir.h"

#include "base/file.h"
#include "base/tree.h"
#include "rpc/job/manifest.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* In the results of a job with a checkpoint.dir, for whoever resumes it by its id. */
#define DIR_LINK OUTPUT_PRIVATE "/checkpoint-dir"
#define LAST_MANIFEST OUTPUT_PRIVATE "/last-manifest"

static const char *dir_of(const Submission *submission)
{
    return submission->kind == JOB_KIND__TRAINING ? submission->spec->checkpoint->dir : "";
}

char *checkpoints_folder(const struct checkpoint_dir *job)
{
    const char *dir = dir_of(job->submission);
    char *folder = *dir ? string_copy(dir) : path_join(job->results, OUTPUT_CHECKPOINTS);
    char *absolute = path_absolute(folder);
    free(folder);
    return absolute;
}

/* On the checkpoints' own file system, so that each can have a hard link. */
char *checkpoints_saved_weights(const struct checkpoint_dir *job)
{
    const char *dir = dir_of(job->submission);
    return *dir ? path_join(dir, "." OUTPUT_SAVED_WEIGHTS)
                : path_join(job->results, OUTPUT_PRIVATE "/" OUTPUT_SAVED_WEIGHTS);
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

struct short_string checkpoints_claim_of(const Submission *submission)
{
    struct short_string claim = {""};
    if (*dir_of(submission))
        snprintf(claim.string, sizeof claim.string, "%016" PRIx64 "\n", submission->identity);
    return claim;
}

enum status checkpoints_check_claim(const Submission *submission, struct error *err)
{
    const char *dir = dir_of(submission);
    return output_has_claim(dir, checkpoints_claim_of(submission).string)
               ? STATUS_OK
               : error_set(err, STATUS_FAILED, "checkpoint.dir: %s has been taken by another job, or is gone",
                           dir);
}

bool checkpoints_are_own(const Submission *submission)
{
    return submission->continues && checkpoints_check_claim(submission, &(struct error){0}) == STATUS_OK;
}

static enum status write_claim(int fd, const char *path, const Submission *submission, struct error *err)
{
    struct short_string claim = checkpoints_claim_of(submission);
    if (ftruncate(fd, 0) != 0)
        return error_set_errno(err, STATUS_FAILED, "write %s", path);
    enum status status = file_write(fd, path, claim.string, strlen(claim.string), err);
    return status == STATUS_OK && fsync(fd) != 0 ? error_set_errno(err, STATUS_FAILED, "write %s", path)
                                                 : status;
}

/* Whether it is checkpoints/ in the results of a `troupe run` that still runs, which locks its events file.
 */
static bool is_of_a_live_run(const char *dir)
{
    char *events = path_join(dir, "../" OUTPUT_EVENTS),
         *checkpoints = path_join(dir, "../" OUTPUT_CHECKPOINTS);
    int fd = paths_are_same_file(dir, checkpoints) ? open(events, O_RDONLY | O_CLOEXEC) : -1;
    bool is_locked = fd >= 0 && flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (fd >= 0)
        close(fd);
    free(checkpoints);
    free(events);
    return is_locked;
}

int checkpoints_lock_results(const char *results)
{
    char *events = path_join(results, OUTPUT_EVENTS);
    int lock = open(events, O_RDWR | O_CLOEXEC);
    if (lock >= 0)
        flock(lock, LOCK_EX | LOCK_NB);
    free(events);
    return lock;
}

/* The lock keeps other jobs out while the scheduler runs. The claim shows whether one came while it was down.
 */
enum status checkpoints_claim(const Submission *submission, bool is_new, int *lock, struct error *err)
{
    const char *dir = dir_of(submission);
    *lock = -1;
    if (!*dir)
        return STATUS_OK;

    char *path = path_join(dir, OUTPUT_CLAIM);
    bool is_in_use = is_of_a_live_run(dir), is_first = is_new || !submission->identity;
    enum status status = is_first ? folder_create_private(dir, err) : STATUS_OK;
    if (status == STATUS_OK && !is_in_use &&
        (*lock = open(path, O_RDWR | O_CLOEXEC | (is_first ? O_CREAT : 0), 0600)) < 0)
        status = error_set_errno(err, STATUS_INVALID, "write %s", path);
    if (status == STATUS_OK && (is_in_use || (flock(*lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)))
        status =
            error_set(err, STATUS_INVALID, "%s is in use by another job; give each a folder of its own", dir);
    if (status == STATUS_OK && is_first)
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

static char *folder_of_ended_job(const char *results)
{
    return path_join(results, folder_holds(results, DIR_LINK) ? DIR_LINK : OUTPUT_CHECKPOINTS);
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

/* The caller frees it. */
static char *newest_manifest(const char *folder)
{
    char *checkpoint = output_checkpoint(folder, newest_step(folder)),
         *path = path_join(checkpoint, OUTPUT_MANIFEST);
    free(checkpoint);
    return path;
}

static bool ends_with_manifest(const char *folder, const char *manifest)
{
    char *newest = newest_manifest(folder);
    bool is_same = files_are_equal(newest, manifest);
    free(newest);
    return is_same;
}

enum status checkpoints_note_dir(const struct checkpoint_dir *job, struct error *err)
{
    const char *dir = dir_of(job->submission);
    char *link = path_join(job->results, DIR_LINK);
    bool has_failed =
        *dir && path_prepare(link, err) == STATUS_OK && symlink(dir, link) != 0 && errno != EEXIST;
    enum status status = has_failed ? error_set_errno(err, STATUS_FAILED, "write %s", link) : STATUS_OK;
    free(link);
    return status;
}

void checkpoints_note_last(const struct checkpoint_dir *job)
{
    char *manifest = newest_manifest(dir_of(job->submission)), *copy = path_join(job->results, LAST_MANIFEST);
    if (folder_holds(job->results, DIR_LINK) && path_exists(manifest))
        file_link(manifest, copy, &(struct error){0}); /* without it, the job is not resumed by its id */
    free(copy);
    free(manifest);
}

/* Sets *is_there if the job's checkpoint.dir ends with the checkpoint that it resumes from. */
static enum status admit_resumed_job(JobSpec *spec, const char *results, bool *is_there, struct error *err)
{
    uint32_t id = spec->resumed_job;
    char *folder = folder_of_ended_job(results), *manifest = newest_manifest(folder);
    char *last = path_join(results, LAST_MANIFEST);
    spec->resumed_case = JOB_SPEC__RESUMED_RESUMED_STEP;
    spec->resumed_step = newest_step(folder);
    *is_there = *spec->checkpoint->dir && ends_with_manifest(spec->checkpoint->dir, manifest);

    enum status status = STATUS_OK;
    if (spec->resumed_step < 0)
        status = error_set(err, STATUS_INVALID, "--resume: job %u has no checkpoint that is whole", id);
    else if (folder_holds(results, DIR_LINK) && !files_are_equal(manifest, last))
        status =
            error_set(err, STATUS_INVALID,
                      "--resume: the newest checkpoint in job %u's checkpoint.dir is no longer its last; "
                      "give the id of the job that wrote it, or a checkpoint's path",
                      id);
    free(last);
    free(manifest);
    free(folder);
    return status;
}

static enum status check_unused(const char *dir, struct error *err)
{
    if (*dir && folder_count(dir, "step-+([0-9])") > 0)
        return error_set(err, STATUS_INVALID,
                         "checkpoint.dir: %s holds an earlier run's checkpoints; "
                         "go on from them with --resume, or choose another",
                         dir);
    return STATUS_OK;
}

enum status checkpoints_admit(JobSpec *spec, const char *resumed, struct error *err)
{
    bool resumes_there = spec->resumed_case == JOB_SPEC__RESUMED_RESUMED_STEP;
    if (spec->resumed_job && admit_resumed_job(spec, resumed, &resumes_there, err) != STATUS_OK)
        return STATUS_INVALID;

    return resumes_there ? STATUS_OK : check_unused(spec->checkpoint->dir, err);
}

enum status checkpoints_admit_command(JobSpec *spec, const char *resumed, bool has_trained, struct error *err)
{
    bool takes_checkpoints = spec->resumed_job && (has_trained || folder_holds(resumed, OUTPUT_CHECKPOINTS));
    return spec->resumed_job && !takes_checkpoints ? check_unused(spec->checkpoint->dir, err)
                                                   : checkpoints_admit(spec, resumed, err);
}

static bool is_no_checkpoint(void *context, const char *name, const struct stat *info)
{
    (void)context, (void)info;
    return strncmp(name, "step-", strlen("step-")) != 0;
}

enum status checkpoints_inherit(const struct checkpoint_dir *job, const char *resumed, struct error *err)
{
    char *theirs = folder_of_ended_job(resumed), *ours = checkpoints_folder(job);
    enum status status =
        paths_are_same_file(theirs, ours) ? STATUS_OK : tree_link(theirs, ours, is_no_checkpoint, NULL, err);
    free(ours);
    free(theirs);
    return status;
}

/* Whether checkpoint.dir ends with the checkpoint that --resume chose, which then counts as the job's own. */
static bool resumes_in_dir(JobSpec *spec, const char *inherited)
{
    const char *dir = spec->checkpoint->dir;
    char *manifest = *spec->resume ? path_join(spec->resume, OUTPUT_MANIFEST) : newest_manifest(inherited);
    bool is_there = path_exists(manifest) && ends_with_manifest(dir, manifest);
    free(manifest);
    if (is_there) {
        spec->resumed_case = JOB_SPEC__RESUMED_RESUMED_STEP;
        spec->resumed_step = newest_step(dir);
    }
    return is_there || (spec->resumed_case == JOB_SPEC__RESUMED_RESUMED_STEP && !spec->resumed_job);
}

enum status checkpoints_attach(Submission *submission, const char *results, int *lock, struct error *err)
{
    const char *dir = dir_of(submission);
    *lock = -1;
    if (!*dir)
        return STATUS_OK;

    char *inherited = path_join(results, OUTPUT_CHECKPOINTS);
    bool is_there = resumes_in_dir(submission->spec, inherited);
    bool is_claimed =
        checkpoints_check_claim(submission, err) == STATUS_OK; /* by an attach that came too late */
    enum status status = is_there || is_claimed ? STATUS_OK : check_unused(dir, err);
    if (status == STATUS_OK)
        status = checkpoints_claim(submission, true, lock, err);
    if (status == STATUS_OK && !is_there && path_exists(inherited))
        status = tree_link(inherited, dir, is_no_checkpoint, NULL, err);
    if (status == STATUS_OK && !paths_are_same_file(inherited, dir))
        path_remove(inherited);
    free(inherited);
    return status;
}
