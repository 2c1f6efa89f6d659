#include "scheduler/storage/checkpoints.h"

#include "base/fault.h"
#include "base/file.h"
#include "base/tree.h"
#include "rpc/files/chunks.h"
#include "rpc/job/manifest.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "rpc/transport/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REPORTS OUTPUT_PRIVATE "/checkpoint-parts" /* has a folder for each draft, of CheckpointParts */
#define COMMITTED ".committed"

/* Below 0 if the draft of that name comes before the part's checkpoint, and 0 if it is that one. */
static int compare_draft(const char *name, const CheckpointPart *part)
{
    char *end;
    int64_t step = strtoll(name + 1, &end, 10);
    uint64_t generation = strtoull(end + 1, NULL, 10);
    if (generation != part->generation)
        return generation < part->generation ? -1 : 1;
    return (step > part->step) - (step < part->step);
}

static void prune_drafts(const char *folder, const CheckpointPart *whole, bool spares_its_own)
{
    struct strings names = {0};
    folder_list(folder, OUTPUT_DRAFT_GLOB, &names);
    for (size_t i = 0; i < names.count; i++) {
        char *path = path_join(folder, names.items[i]);
        if (compare_draft(names.items[i], whole) < (spares_its_own ? 0 : 1))
            path_remove(path);
        free(path);
    }
    strings_free(&names);
}

/* Each is renamed to a draft before it is removed, so that a crash leaves no half checkpoint. Any of a later
 * step was found damaged when the job resumed, and stays until it is replaced. */
static void prune(const struct checkpoint_dir *job, const char *folder, const CheckpointPart *whole,
                  int64_t spared_step)
{
    int64_t keep = job->submission->spec->checkpoint->keep;
    size_t count;
    int64_t *steps = output_list_checkpoints(folder, &count);
    for (size_t i = 0; i < count; i++) {
        char *path = output_checkpoint(folder, steps[i]),
             *discarded = output_checkpoint_draft(folder, steps[i], 0);
        if (steps[i] <= whole->step && keep > 0)
            keep -= checkpoint_is_whole(path);
        else if (steps[i] < whole->step && steps[i] != spared_step)
            rename(path, discarded);
        free(discarded);
        free(path);
    }
    free(steps);
}

/* An earlier checkpoint of the same step ends up under a draft's name, and is pruned. */
static bool rename_draft(const char *folder, const char *draft, const char *path, int64_t step)
{
    if (rename(draft, path) == 0 || renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE) == 0)
        return true;

    char *discarded = output_checkpoint_draft(folder, step, 0); /* NFS cannot exchange */
    path_remove(discarded);
    bool is_named = path_exists(draft) && rename(path, discarded) == 0 && rename(draft, path) == 0;
    free(discarded);
    return is_named;
}

/* Whether a commit that was cut short got as far as naming it. */
static bool is_named(const char *path, const CheckpointPart *whole)
{
    CheckpointPart *found;
    bool is_same =
        manifest_read(path, &found, &(struct error){0}) == STATUS_OK && found->n_files == whole->n_files;
    for (size_t i = 0; is_same && i < whole->n_files; i++)
        is_same = found->files[i]->checksum == whole->files[i]->checksum;
    message_free(found);
    return is_same && manifest_check_checksums(path, whole, &(struct error){0}) == STATUS_OK;
}

/* After a commit that was cut short, the draft may be the checkpoint that it replaced, and its manifest may
 * be half written. So a draft takes another's place only if every byte of it is right. */
static enum status check_draft(const char *draft, const char *path, const CheckpointPart *whole,
                               struct error *err)
{
    enum status status = manifest_check_files(draft, whole, err);
    return status == STATUS_OK && path_exists(path) ? manifest_check_checksums(draft, whole, err) : status;
}

static enum status write_manifest(const struct checkpoint_dir *job, const char *draft,
                                  const CheckpointPart *whole, struct error *err)
{
    char *saved = checkpoints_saved_weights(job), *copy = path_join(draft, OUTPUT_SAVED_WEIGHTS);
    enum status status = tree_link(saved, copy, NULL, NULL, err);
    if (status == STATUS_OK && path_exists(copy))
        status = folder_sync(copy, err);
    if (status == STATUS_OK)
        status = manifest_write(draft, whole, err);
    FAULT_POINT("checkpoint-manifest");
    free(copy);
    free(saved);
    return status == STATUS_OK ? folder_sync(draft, err) : status;
}

static enum status commit(const struct checkpoint_dir *job, const CheckpointPart *whole, int64_t spared_step,
                          struct error *err)
{
    char *folder = checkpoints_folder(job), *path = output_checkpoint(folder, whole->step);
    char *draft = output_checkpoint_draft(folder, whole->step, whole->generation);
    enum status status = checkpoints_check_claim(job->submission, err);
    if (status == STATUS_OK && check_draft(draft, path, whole, err) == STATUS_OK) {
        status = write_manifest(job, draft, whole, err);
        if (status == STATUS_OK && !rename_draft(folder, draft, path, whole->step))
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    } else if (status == STATUS_OK && !is_named(path, whole)) {
        status =
            error_wrap(err, STATUS_FAILED, "the checkpoint of step %" PRId64 " is not whole", whole->step);
    }
    FAULT_POINT("checkpoint-named");

    if (status == STATUS_OK)
        status = folder_sync(folder, err);
    if (status == STATUS_OK)
        prune(job, folder, whole, spared_step);
    free(draft);
    free(path);
    free(folder);
    return status;
}

/* NULL until the folder has every part. If a power cut has emptied one, the checkpoint is never committed. */
static CheckpointPart *join_reports(const char *reports, const CheckpointPart *latest)
{
    struct strings names = {0};
    struct text packed = {0};
    folder_list(reports, "[!.]*", &names);
    size_t found = 0;
    for (size_t i = 0; names.count == latest->parts && i < names.count; i++) {
        char *path = path_join(reports, names.items[i]);
        size_t before = packed.length;
        found += file_read(path, STREAM_CHUNK_BYTES, &packed, &(struct error){0}) == STATUS_OK &&
                 packed.length > before;
        free(path);
    }

    /* Protobuf reads concatenated messages as one, which has all their files. */
    CheckpointPart *whole =
        found == latest->parts ? message_unpack(&checkpoint_part__descriptor, message_bytes(&packed)) : NULL;
    text_free(&packed);
    strings_free(&names);
    return whole;
}

static enum status store_report(const char *reports, const char *name, const void *message, struct error *err)
{
    struct text packed = {0};
    char *path = path_join(reports, name);
    message_pack(message, &packed);
    unlink(path);
    enum status status = file_append(path, packed.data, packed.length, &(size_t){0}, err);
    free(path);
    text_free(&packed);
    return status;
}

/* Whether the part's checkpoint, or a later one, is committed. After an outage a node's parts may overtake
 * those that its worker sends again, whose draft is then gone. */
static bool is_settled(const char *all_reports, const CheckpointPart *part)
{
    struct strings names = {0};
    bool is_found = false;
    folder_list(all_reports, OUTPUT_DRAFT_GLOB, &names);
    for (size_t i = 0; !is_found && i < names.count; i++) {
        char *reports = path_join(all_reports, names.items[i]);
        is_found = compare_draft(names.items[i], part) >= 0 && folder_holds(reports, COMMITTED);
        free(reports);
    }
    strings_free(&names);
    return is_found;
}

enum status checkpoints_add_part(const struct checkpoint_dir *job, const CheckpointPart *part,
                                 int64_t spared_step, CheckpointPart **committed, struct error *err)
{
    *committed = NULL;
    if (part->n_files == 0 || !path_is_confined(part->files[0]->name))
        return STATUS_OK;

    char *all = path_join(job->results, REPORTS);
    char *reports = output_checkpoint_draft(all, part->step, part->generation);
    bool is_repeated = is_settled(all, part);
    enum status status = is_repeated ? STATUS_OK : store_report(reports, part->files[0]->name, part, err);
    CheckpointPart *whole = !is_repeated && status == STATUS_OK ? join_reports(reports, part) : NULL;
    if (whole && (status = commit(job, whole, spared_step, err)) == STATUS_OK)
        *committed = whole;
    else
        message_free(whole);
    free(reports);
    free(all);
    return status;
}

/* Drafts go only now, because until the mark is there, an overtaken part that comes again needs its own. */
enum status checkpoints_mark_recorded(const struct checkpoint_dir *job, const CheckpointPart *committed,
                                      struct error *err)
{
    char *all = path_join(job->results, REPORTS), *folder = checkpoints_folder(job);
    char *reports = output_checkpoint_draft(all, committed->step, committed->generation);
    enum status status = store_report(reports, COMMITTED, committed, err);
    prune_drafts(folder, committed, false);
    prune_drafts(all, committed, true);
    free(reports);
    free(folder);
    free(all);
    return status;
}

static enum status write_draft_chunk(const struct checkpoint_dir *job, uint64_t sender,
                                     const FileChunk *chunk, struct error *err)
{
    FileChunk inner = *chunk;
    inner.name += strlen(OUTPUT_CHECKPOINTS "/");
    char *folder = checkpoints_folder(job);
    char *draft = string_format("%s/%.*s", folder, (int)strcspn(inner.name, "/"), inner.name);
    bool is_stale = chunk_is_stale(folder, sender, &inner);
    enum status status =
        is_stale || !path_is_confined(inner.name) ? STATUS_OK : folder_create_private(draft, err);
    if (status == STATUS_OK && !is_stale)
        status = chunk_write(folder, sender, &inner, err);
    free(draft);
    free(folder);
    return status;
}

/* Later checkpoints hold that file of the results. */
static enum status keep_weights(const struct checkpoint_dir *job, const char *name, struct error *err)
{
    char *saved = checkpoints_saved_weights(job), *copy = path_join(saved, name);
    char *path = path_join(job->results, name);
    enum status status = folder_create_private(saved, err);
    if (status == STATUS_OK)
        status = file_link(path, copy, err);
    free(path);
    free(copy);
    free(saved);
    return status;
}

/* A job can put links into its results, by returning them from its working directory. */
static bool may_be_written(const char *results, const char *name)
{
    return !tree_has_link(results, name) && strncmp(name, OUTPUT_PRIVATE, strlen(OUTPUT_PRIVATE)) != 0;
}

enum status checkpoints_write_chunk(const struct checkpoint_dir *job, uint64_t sender, const FileChunk *chunk,
                                    struct error *err)
{
    if (strncmp(chunk->name, OUTPUT_CHECKPOINTS "/", strlen(OUTPUT_CHECKPOINTS "/")) == 0)
        return write_draft_chunk(job, sender, chunk, err);
    if (!may_be_written(job->results, chunk->name))
        return error_set(err, STATUS_INVALID,
                         "%s is not a path inside the results folder, with no link in it",
                         format_quoted(chunk->name).string);

    enum status status = chunk_write(job->results, sender, chunk, err);
    return status == STATUS_OK && chunk->last && chunk->is_kept_in_checkpoints
               ? keep_weights(job, chunk->name, err)
               : status;
}

void checkpoints_finish(const struct checkpoint_dir *job)
{
    if (job->submission->kind != JOB_KIND__TRAINING ||
        checkpoints_check_claim(job->submission, &(struct error){0}) != STATUS_OK)
        return;

    char *folder = checkpoints_folder(job), *saved = checkpoints_saved_weights(job);
    char *reports = path_join(job->results, REPORTS);
    folder_remove_matching(folder, OUTPUT_DRAFT_GLOB);
    path_remove(saved);
    path_remove(reports);
    if (*job->submission->spec->checkpoint->dir && !job->submission->may_be_requeued) {
        checkpoints_note_last(job);
        folder_remove_matching(folder, OUTPUT_CLAIM);
    }
    free(reports);
    free(saved);
    free(folder);
}
