#include "worker/data/mapped_files.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

#include <stdlib.h>

enum { MIN_INTERVAL_MS = 1000, INTERVAL_PER_CHECK_TIME = 1000 };

void mapped_files_add(struct mapped_files *mapped_files, const char *path)
{
    struct stat info;
    if (stat(path, &info) == 0)
        *APPEND(mapped_files->items, mapped_files->count) = (struct mapped_file){string_copy(path), info};
}

void mapped_files_free(struct mapped_files *mapped_files)
{
    for (size_t i = 0; i < mapped_files->count; i++)
        free(mapped_files->items[i].path);
    free(mapped_files->items);
    *mapped_files = (struct mapped_files){0};
}

static bool was_written(const struct mapped_file *file)
{
    struct stat now;
    const struct stat *then = &file->info;
    return stat(file->path, &now) == 0 && now.st_dev == then->st_dev && now.st_ino == then->st_ino &&
           (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != then->st_mtim.tv_nsec);
}

enum status mapped_files_check(const struct mapped_files *mapped_files, struct error *err)
{
    for (size_t i = 0; i < mapped_files->count; i++)
        if (was_written(&mapped_files->items[i]))
            return error_set(err, STATUS_FAILED, "%s was written while the job was reading it",
                             mapped_files->items[i].path);
    return STATUS_OK;
}

enum status mapped_files_check_throttled(struct mapped_files *mapped_files, struct error *err)
{
    int64_t start = clock_milliseconds();
    if (start < mapped_files->next_check)
        return STATUS_OK;
    enum status status = mapped_files_check(mapped_files, err);
    mapped_files->next_check =
        start + MIN_INTERVAL_MS + (clock_milliseconds() - start) * INTERVAL_PER_CHECK_TIME;
    return status;
}
