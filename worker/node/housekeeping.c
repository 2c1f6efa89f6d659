#include "worker/node/housekeeping.h"

#include "base/clock.h"
#include "base/file.h"
#include "worker/node/pending_list.h"
#include "worker/node/writeback.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { SWEEP_MS = 10 * 60 * 1000, RECONNECT_MS = 1000 };

/* The files of a job that ran as a user of its own are read with that user's rights. */
static void assume_owner_of(const struct work_folder *work, const char *kept, const char *files)
{
    struct stat info;
    if (geteuid() != 0 || lstat(files, &info) != 0 || info.st_uid == 0)
        return;

    work_folder_let_users_in(work);
    chmod(kept, S_IRWXU | S_IXGRP | S_IXOTH);
    file_access_assume(&(struct account){.uid = info.st_uid, .gid = info.st_gid});
}

/* Sets *count to the files that the scheduler lacked. */
static enum status write_back_changes(struct housekeeping *housekeeping, uint32_t job, const char *kept,
                                      const char *files, int64_t since, size_t *count, struct error *err)
{
    FileOrigin origin = FILE_ORIGIN__INIT;
    origin.job = job;
    origin.node = (char *)housekeeping->settings->node;
    origin.is_from_kept_dir = true;

    struct open_files open_files;
    open_files_init(&open_files);
    struct folder_index index = {.root = files};
    assume_owner_of(housekeeping->settings->work, kept, files);
    index_build(&index, since, false);

    char *pending = path_join(kept, WORK_KEPT_PENDING);
    struct file_access access = file_access_suspend();
    pending_list_read(pending, &origin, &index, &open_files);
    file_access_resume(access);
    *count = index.pending.count;

    struct writeback writeback = {&housekeeping->helper.client, &origin, &index, &open_files,
                                  .is_final = true};
    enum status status = writeback_run(&writeback, err);
    file_access_suspend();
    const char *failure = writeback.failure.message[0] ? writeback.failure.message : index.unreadable.message;
    if (status == STATUS_OK && *failure)
        status = error_set(err, STATUS_FAILED, "%s", failure);
    if (status == STATUS_OK)
        unlink(pending);
    free(pending);
    open_files_free(&open_files);
    index_free(&index);
    return status;
}

/* A directory that has just been written back stays until the next sweep, because the job's error told the
 * user where it is. */
static enum status retry_kept_dir(struct housekeeping *housekeeping, const char *name)
{
    const struct work_folder *work = housekeeping->settings->work;
    char *kept = path_join(work->kept, name);
    char *files = path_join(kept, WORK_KEPT_FILES), *mark = path_join(kept, WORK_KEPT_MARK);
    uint32_t job = (uint32_t)strtoul(name, NULL, 10);
    struct error err;
    int64_t since, began = clock_unix_microseconds() * 1000;
    size_t count = 0;
    enum status status = work_folder_read_mark(work, mark, &since)
                             ? write_back_changes(housekeeping, job, kept, files, since, &count, &err)
                             : error_set(&err, STATUS_INVALID, "they are not known to be of this cluster");

    if (status == STATUS_OK && count == 0) {
        path_remove(kept);
    } else if (status == STATUS_OK) {
        work_folder_write_mark(work, mark, began, &err);
        fprintf(stderr, "job %u: the files that were kept here have been returned\n", job);
    } else if (status != STATUS_BROKEN && status != STATUS_INTERRUPTED &&
               !string_map_get(&housekeeping->logged, name)) {
        string_map_put(&housekeeping->logged, name)->value = housekeeping;
        fprintf(stderr, "job %u: its files stay in %s: %s\n", job, files, err.message);
    }
    free(mark);
    free(files);
    free(kept);
    return status;
}

static void run(void *context)
{
    struct housekeeping *housekeeping = context;
    const struct work_folder *work = housekeeping->settings->work;
    while (!housekeeping->helper.is_quitting) {
        struct strings names = {0};
        bool is_unreachable = false;
        folder_list(work->kept, "+([0-9])-*", &names);
        for (size_t i = 0; !is_unreachable && i < names.count; i++)
            is_unreachable = retry_kept_dir(housekeeping, names.items[i]) == STATUS_BROKEN;
        strings_free(&names);
        if (!is_unreachable) {
            housekeeping->were_tried = true;
            eventfd_write(housekeeping->settings->event_fd, 1);
            blobs_sweep(work->cache);
        }

        pthread_mutex_lock(&housekeeping->helper.lock);
        helper_sleep(&housekeeping->helper, is_unreachable ? RECONNECT_MS : SWEEP_MS);
        pthread_mutex_unlock(&housekeeping->helper.lock);
    }
}

enum status housekeeping_start(struct housekeeping *housekeeping, const struct dir_settings *settings,
                               struct error *err)
{
    *housekeeping = (struct housekeeping){.settings = settings};
    return helper_start(&housekeeping->helper, settings->contact, run, housekeeping, err);
}

void housekeeping_stop(struct housekeeping *housekeeping)
{
    helper_join(&housekeeping->helper);
    string_map_free(&housekeeping->logged, NULL);
}
