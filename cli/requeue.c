#include "cli/requeue.h"

#include "base/file.h"
#include "base/memory.h"
#include "cli/local.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "scheduler/storage/results.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define RECORD_FILE OUTPUT_PRIVATE "/slurm.json"
#define RECORD_FIELDS "{s:i, s:s, s:I, s:I, s:I, s:I, s:i}"

enum { RECORD_FORMAT = 1, MAX_LOSSES = 3 };

struct record {
    json_int_t restarts, job_digest, checkpoints, losses;
    int end;
};

/* The same for every start of this line of the script. The caller frees it. */
static char *name_run(const struct slurm *slurm)
{
    return string_format("%s/%s/%016" PRIx64, slurm->cluster, slurm->job, slurm->arguments);
}

/* False unless the folder is this run's, from before the job was last requeued. */
static bool read_earlier_record(const struct slurm *slurm, const char *folder, struct record *out)
{
    char *path = path_join(folder, RECORD_FILE), *ours = name_run(slurm);
    json_t *json = json_load_file(path, 0, NULL);
    int format = 0;
    const char *run = "";
    bool is_ours = json_unpack(json, RECORD_FIELDS, "format", &format, "run", &run, "restarts",
                               &out->restarts, "job", &out->job_digest, "checkpoints", &out->checkpoints,
                               "losses", &out->losses, "end", &out->end) == 0 &&
                   format == RECORD_FORMAT && strcmp(run, ours) == 0 && out->restarts < slurm->restarts;
    json_decref(json);
    free(ours);
    free(path);
    return is_ours;
}

enum status attempt_record(const struct slurm *slurm, const struct attempt *attempt, const char *folder,
                           enum attempt_end end, struct error *err)
{
    char *path = path_join(folder, RECORD_FILE), *run = name_run(slurm);
    json_t *json =
        json_pack(RECORD_FIELDS, "format", RECORD_FORMAT, "run", run, "restarts", (json_int_t)slurm->restarts,
                  "job", (json_int_t)attempt->job_digest, "checkpoints", (json_int_t)attempt->checkpoints,
                  "losses", (json_int_t)attempt->losses, "end", end);
    char *line = memory_require(json_dumps(json, 0));
    struct text contents = {0};
    text_printf(&contents, "%s\n", line);

    enum status status = folder_create_private(folder, err);
    if (status == STATUS_OK)
        status = path_prepare(path, err);
    if (status == STATUS_OK)
        status = file_replace_private(path, &contents, err);
    text_free(&contents);
    free(line);
    json_decref(json);
    free(run);
    free(path);
    return status;
}

/* A script that has one line several times takes their folders in order. */
static char *find_earlier_folder(const struct slurm *slurm, struct record *record)
{
    struct strings names = {0};
    if (slurm->restarts > 0)
        folder_list(LOCAL_RUNS, "*-+([0-9])", &names);

    char *found = NULL;
    for (size_t i = 0; !found && i < names.count; i++) {
        char *folder = path_join(LOCAL_RUNS, names.items[i]);
        if (read_earlier_record(slurm, folder, record))
            found = folder;
        else
            free(folder);
    }
    strings_free(&names);
    return found;
}

static uint64_t digest_of_job(const JobSpec *job)
{
    JobSpec lasting = *job;
    lasting.n_passed_env = 0;
    struct text yaml = {0};
    job_write(&lasting, &yaml);
    uint64_t digest = XXH3_64bits(yaml.data, yaml.length);
    text_free(&yaml);
    return digest;
}

static int64_t count_checkpoints(const char *folder)
{
    static const char event[] = "\n{\"event\": \"checkpoint\"";
    char *path = path_join(folder, OUTPUT_EVENTS);
    struct mapping events = {0};
    int64_t count = 0;
    if (file_map(path, &events, &(struct error){0}) == STATUS_OK && events.size > 0)
        for (const unsigned char *at = events.bytes, *end = at + events.size;
             (at = memmem(at, (size_t)(end - at), event, strlen(event))); at++)
            count++;
    file_unmap(&events);
    free(path);
    return count;
}

/* A run that is always cut off would otherwise be requeued for ever. */
static enum status take_over(const struct slurm *slurm, const struct record *earlier, const char *folder,
                             struct attempt *attempt, struct error *err)
{
    attempt->continues = true;
    attempt->has_succeeded = earlier->end == ATTEMPT_SUCCEEDED;
    if (attempt->has_succeeded)
        return attempt_record(slurm, attempt, folder, ATTEMPT_SUCCEEDED, err);
    if ((uint64_t)earlier->job_digest != attempt->job_digest)
        return error_set(
            err, STATUS_INVALID,
            "the job has changed since it began in %s; undo that and requeue Slurm job %s, or go on "
            "with the changes in a new job, with --resume",
            folder, slurm->job);

    attempt->checkpoints = count_checkpoints(folder);
    bool was_in_vain = earlier->end == ATTEMPT_UNFINISHED && attempt->checkpoints == earlier->checkpoints;
    attempt->losses = was_in_vain ? earlier->losses + 1 : 0;
    if (attempt->losses < MAX_LOSSES)
        return STATUS_OK;

    attempt_record(slurm, attempt, folder, ATTEMPT_INTERRUPTED, err);
    return error_set(err, STATUS_FAILED,
                     "the run in %s was cut off %d times in a row with no new checkpoint; "
                     "`scontrol requeue %s` tries again",
                     folder, MAX_LOSSES, slurm->job);
}

enum status attempt_prepare(const struct slurm *slurm, const JobSpec *job, char **folder, struct attempt *out,
                            struct error *err)
{
    char *run = name_run(slurm);
    *out = (struct attempt){.identity = XXH3_64bits(run, strlen(run)) | 1, .job_digest = digest_of_job(job)};
    free(run);

    struct record earlier;
    if (*folder ? read_earlier_record(slurm, *folder, &earlier)
                : (*folder = find_earlier_folder(slurm, &earlier)) != NULL)
        return take_over(slurm, &earlier, *folder, out, err);
    return *folder ? output_check_unused(*folder, err) : STATUS_OK;
}

enum status attempt_skip_output(const char *folder, struct watching *watching, struct error *err)
{
    char *logs = path_join(folder, "logs");
    uint32_t end = journal_of_rank((uint32_t)folder_count(logs, "rank-*.log"), false);
    free(logs);

    enum status status = results_continue(&(struct results){.folder = (char *)folder}, err);
    for (uint32_t journal = 0; journal < end; journal++)
        *APPEND(watching->offsets, watching->offset_count) = results_length(folder, journal);
    return status;
}
