#include "rpc/job/outputs.h"

#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/weights_files.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_BYTES = 200 };

static const char *const ours[] = {OUTPUT_EVENTS, OUTPUT_MODEL,       WEIGHTS_INDEX, "job.yaml",
                                   "format.json", OUTPUT_CHECKPOINTS, "logs"};

enum status output_check_unused(const char *folder, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(ours); i++) {
        const char *name = strcmp(ours[i], "logs") == 0 ? "logs/rank-0.log" : ours[i];
        if (folder_holds(folder, name))
            return error_set(err, STATUS_INVALID,
                             "%s already holds %s, and a run never overwrites; choose another --out", folder,
                             name);
    }
    return STATUS_OK;
}

enum status output_check_name(const char *name, struct error *err)
{
    if (!path_is_confined(name) || strlen(name) > MAX_NAME_BYTES || strstr(name, OUTPUT_PARTIAL))
        return error_set(err, STATUS_INVALID, "%s is not a path of up to %d bytes inside the results folder",
                         format_quoted(name).string, MAX_NAME_BYTES);

    size_t length = strcspn(name, "/");
    if (strncmp(name, OUTPUT_PRIVATE, strlen(OUTPUT_PRIVATE)) == 0)
        return error_set(err, STATUS_INVALID, OUTPUT_PRIVATE " in the results folder is troupe's own");
    for (size_t i = 0; i < COUNT_OF(ours); i++)
        if (strlen(ours[i]) == length && memcmp(name, ours[i], length) == 0)
            return error_set(err, STATUS_INVALID, "%s in the results folder is troupe's own", ours[i]);
    return STATUS_OK;
}

char *output_checkpoint(const char *folder, int64_t step)
{
    return string_format("%s/step-%" PRId64, folder, step);
}

char *output_checkpoint_draft(const char *folder, int64_t step, uint64_t generation)
{
    return string_format("%s/.%" PRId64 "-%" PRIu64 OUTPUT_PARTIAL, folder, step, generation);
}

bool output_has_claim(const char *folder, const char *claim)
{
    enum { MAX_CLAIM_BYTES = 256 };
    char *path = path_join(folder, OUTPUT_CLAIM);
    struct text found = {0};
    bool has_it = !*claim || (file_read(path, MAX_CLAIM_BYTES, &found, &(struct error){0}) == STATUS_OK &&
                              strcmp(text_string(&found), claim) == 0);
    text_free(&found);
    free(path);
    return has_it;
}

static int newest_first(const void *a, const void *b)
{
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left < right) - (left > right);
}

int64_t *output_list_checkpoints(const char *folder, size_t *count)
{
    int64_t *steps = NULL;
    *count = 0;
    DIR *entries = opendir(folder);
    if (!entries)
        return NULL;

    for (struct dirent *entry; (entry = readdir(entries));) {
        const char *digits = strncmp(entry->d_name, "step-", 5) == 0 ? entry->d_name + 5 : "";
        if (*digits && !digits[strspn(digits, "0123456789")])
            *APPEND(steps, *count) = strtoll(digits, NULL, 10);
    }
    closedir(entries);
    if (steps)
        qsort(steps, *count, sizeof *steps, newest_first);
    return steps;
}
