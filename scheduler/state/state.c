#include "scheduler/state/state.h"

#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/owner_settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LOW_DISK_BYTES ((uint64_t)1 << 30)

void scheduler_log(const struct scheduler *scheduler, const char *format, ...)
{
    struct text line = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&line, format, arguments);
    va_end(arguments);
    if (!scheduler->private_results)
        fprintf(stderr, "%s\n", text_string(&line));
    text_free(&line);
}

char *scheduler_job_folder(const struct scheduler *scheduler, uint32_t id)
{
    return scheduler->private_results ? string_copy(scheduler->private_results)
                                      : string_format("%s/%u", scheduler->job_folders, id);
}

char *scheduler_uploads_of(const struct scheduler *scheduler, const char *owner)
{
    bool is_first = strcmp(owner, OWNER_OF_CLUSTER) == 0; /* whose uploads are where version 1 had them */
    return is_first ? string_copy(scheduler->uploads) : path_join(scheduler->uploads, owner);
}

char *scheduler_disk_warning(const struct scheduler *scheduler)
{
    uint64_t spare = scheduler->job_folders ? disk_free_bytes(scheduler->job_folders) : UINT64_MAX;
    return spare >= LOW_DISK_BYTES
               ? NULL
               : string_format("the scheduler is short of room, with %s left on the disk of %s: "
                               "`troupe remove JOB` frees a job's results",
                               format_bytes(spare).string, scheduler->job_folders);
}

void scheduler_add_disk_warning(const struct scheduler *scheduler, struct error *err)
{
    char *warning = scheduler_disk_warning(scheduler);
    if (warning)
        error_advise(err, "%s", warning);
    free(warning);
}
