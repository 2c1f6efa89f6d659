#include "worker/data/stamps.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

#include <stdlib.h>

enum { MIN_INTERVAL_MS = 1000, INTERVAL_PER_CHECK_TIME = 1000 };

void stamps_add(struct stamps *stamps, const char *path)
{
    struct stat info;
    if (stat(path, &info) == 0)
        *APPEND(stamps->items, stamps->count) = (struct data_stamp){string_copy(path), info};
}

void stamps_free(struct stamps *stamps)
{
    for (size_t i = 0; i < stamps->count; i++)
        free(stamps->items[i].path);
    free(stamps->items);
    *stamps = (struct stamps){0};
}

static bool was_written(const struct data_stamp *stamp)
{
    struct stat now;
    const struct stat *then = &stamp->info;
    return stat(stamp->path, &now) == 0 && now.st_dev == then->st_dev && now.st_ino == then->st_ino &&
           (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != then->st_mtim.tv_nsec);
}

enum status stamps_check(const struct stamps *stamps, struct error *err)
{
    for (size_t i = 0; i < stamps->count; i++)
        if (was_written(&stamps->items[i]))
            return error_set(err, STATUS_FAILED, "%s was written while the job was reading it",
                             stamps->items[i].path);
    return STATUS_OK;
}

enum status stamps_check_now_and_then(struct stamps *stamps, struct error *err)
{
    int64_t start = clock_milliseconds();
    if (start < stamps->next_check)
        return STATUS_OK;
    enum status status = stamps_check(stamps, err);
    stamps->next_check = start + MIN_INTERVAL_MS + (clock_milliseconds() - start) * INTERVAL_PER_CHECK_TIME;
    return status;
}
