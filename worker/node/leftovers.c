#include "worker/node/leftovers.h"

#include "base/clock.h"
#include "base/file.h"
#include "worker/node/pending_list.h"
#include "worker/node/returning.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { SWEEP_MS = 10 * 60 * 1000, RECONNECT_MS = 1000 };

/* Sets *count to the files that the scheduler lacked. */
static enum status return_changes(struct leftovers *leftovers, uint32_t job, const char *kept,
                                  const char *files, int64_t since, size_t *count, struct error *err)
{
    FileOrigin origin = FILE_ORIGIN__INIT;
    origin.job = job;
    origin.node = (char *)leftovers->settings->node;
    origin.is_leftover = true;

    struct open_files judged;
    open_files_init(&judged);
    struct folder_index index = {.root = files};
    index_build(&index, since, false);
    char *verdicts = path_join(kept, WORK_KEPT_VERDICTS);
    pending_list_read(verdicts, &origin, &index, &judged);
    *count = index.pending.count;

    struct returning returning = {&leftovers->helper.client, &origin, &index, &judged, .is_final = true};
    enum status status = returning_run(&returning, err);
    const char *failure = returning.failure.message[0] ? returning.failure.message : index.unreadable.message;
    if (status == STATUS_OK && *failure)
        status = error_set(err, STATUS_FAILED, "%s", failure);
    if (status == STATUS_OK)
        unlink(verdicts);
    free(verdicts);
    open_files_free(&judged);
    index_free(&index);
    return status;
}

/* One that has just been returned is left until the next time, for whoever was told where it is. */
static enum status attend_to(struct leftovers *leftovers, const char *name)
{
    const struct work_folder *work = leftovers->settings->work;
    char *kept = path_join(work->kept, name);
    char *files = path_join(kept, WORK_KEPT_FILES), *mark = path_join(kept, WORK_KEPT_MARK);
    uint32_t job = (uint32_t)strtoul(name, NULL, 10);
    struct error err;
    int64_t since, began = clock_unix_microseconds() * 1000;
    size_t count = 0;
    enum status status = work_folder_read_mark(work, mark, &since)
                             ? return_changes(leftovers, job, kept, files, since, &count, &err)
                             : error_set(&err, STATUS_INVALID, "they are not known to be of this cluster");

    if (status == STATUS_OK && count == 0) {
        path_remove(kept);
    } else if (status == STATUS_OK) {
        work_folder_write_mark(work, mark, began, &err);
        fprintf(stderr, "job %u: the files that were kept here have been returned\n", job);
    } else if (status != STATUS_BROKEN && status != STATUS_INTERRUPTED &&
               !string_map_get(&leftovers->explained, name)) {
        string_map_put(&leftovers->explained, name)->value = leftovers;
        fprintf(stderr, "job %u: its files stay in %s: %s\n", job, files, err.message);
    }
    free(mark);
    free(files);
    free(kept);
    return status;
}

static void run(void *context)
{
    struct leftovers *leftovers = context;
    const struct work_folder *work = leftovers->settings->work;
    while (!leftovers->helper.is_quitting) {
        struct strings names = {0};
        bool is_away = false;
        folder_list(work->kept, "+([0-9])-*", &names);
        for (size_t i = 0; !is_away && i < names.count; i++)
            is_away = attend_to(leftovers, names.items[i]) == STATUS_BROKEN;
        strings_free(&names);
        if (!is_away) {
            leftovers->were_tried = true;
            eventfd_write(leftovers->settings->news, 1);
            blobs_sweep(work->cache);
        }

        pthread_mutex_lock(&leftovers->helper.lock);
        helper_sleep(&leftovers->helper, is_away ? RECONNECT_MS : SWEEP_MS);
        pthread_mutex_unlock(&leftovers->helper.lock);
    }
}

enum status leftovers_start(struct leftovers *leftovers, const struct dir_settings *settings,
                            struct error *err)
{
    *leftovers = (struct leftovers){.settings = settings};
    return helper_start(&leftovers->helper, settings->contact, run, leftovers, err);
}

void leftovers_stop(struct leftovers *leftovers)
{
    helper_join(&leftovers->helper);
    string_map_free(&leftovers->explained, NULL);
}
