#include "worker/node/working_dir.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "rpc/client/outbox.h"
#include "rpc/proto/message.h"
#include "worker/node/checkout.h"
#include "worker/node/pending_list.h"
#include "worker/node/writeback.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

/* Files that are written together should be sent together, so we wait for a quiet moment, but not for
 * long. */
enum { TICK_MS = 250, MAX_DELAY_MS = 2000, RECONNECT_MS = 500, RETRY_MS = 10000 };

#define FAR_FUTURE (INT64_C(4000000000) * 1000000000)

/* No file that changes from now on has an earlier time. */
static int64_t before_now(void)
{
    enum { MAX_TICK_US = 10000 };
    return (clock_unix_microseconds() - MAX_TICK_US) * 1000;
}

static void note(struct working_dir *dir, const char *format, ...) PRINTF_LIKE(2);
static void note(struct working_dir *dir, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&dir->helper.lock);
    text_printf(&dir->notes, "[troupe: ");
    text_vprintf(&dir->notes, format, arguments);
    text_printf(&dir->notes, "]\n");
    pthread_mutex_unlock(&dir->helper.lock);
    va_end(arguments);
    eventfd_write(dir->settings->event_fd, 1);
}

/* Each phase's function does some work, and returns how long to sleep before it is called again, or DONE. */
enum { DONE = -1 };

static int64_t fill(struct working_dir *dir)
{
    const struct work_folder *work = dir->settings->work;
    enum status status = dir->is_kept ? error_set(&dir->failure, STATUS_FAILED,
                                                  "%s has files that were not returned", dir->path)
                                      : work_folder_mark(work, dir->job, FAR_FUTURE, &dir->failure);
    if (status != STATUS_OK)
        return DONE;

    status = work_folder_prepare(work, dir->job, working_dir_account(dir), &dir->failure);
    if (status == STATUS_OK)
        status = checkout(&dir->helper.client, work, &dir->origin, &dir->index, &dir->failure);
    index_build(&dir->index, INT64_MAX, status == STATUS_OK);
    if (status == STATUS_OK)
        status = work_folder_mark(work, dir->job, before_now(), &dir->failure);

    dir->is_filled = status == STATUS_OK;
    if (dir->is_filled) {
        dir->failure.message[0] = '\0';
        open_files_reset(&dir->open_files, dir->path);
    } else {
        index_free(&dir->index);
        work_folder_remove(work, dir->job);
    }
    return status == STATUS_BROKEN ? RECONNECT_MS : DONE;
}

static enum status write_back(struct working_dir *dir, bool is_final, int64_t began, struct error *err)
{
    struct writeback writeback = {&dir->helper.client, &dir->origin, &dir->index,
                                  &dir->open_files,    dir->scratch, .is_final = is_final};
    enum status status = writeback_run(&writeback, err);
    dir->written_back_at = clock_milliseconds();
    if (status == STATUS_OK && !dir->index.needs_scan && !dir->index.unreadable.message[0] &&
        (is_final || dir->index.is_watched))
        work_folder_mark(dir->settings->work, dir->job, writeback_horizon(&dir->index, began), err);

    for (size_t i = 0; i < writeback.cut_off.count; i++)
        note(
            dir,
            "%s was cut off as it was being written, so its last whole copy stands; this one is in files-by-node/",
            format_quoted(writeback.cut_off.items[i]).string);
    strings_free(&writeback.cut_off);
    return status == STATUS_OK && writeback.failure.message[0]
               ? error_set(err, STATUS_FAILED, "%s", writeback.failure.message)
               : status;
}

static int64_t sync_changes(struct working_dir *dir)
{
    if (outbox_return(dir->scratch, &dir->helper.client, dir->job))
        eventfd_write(dir->settings->event_fd, 1); /* a worker's exit may be waiting for that */

    int64_t began = before_now();
    bool is_busy = index_refresh(&dir->index);
    dir->was_written |= dir->index.pending.count > 0;
    if ((is_busy && clock_milliseconds() - dir->written_back_at < MAX_DELAY_MS) ||
        !writeback_is_due(&dir->index))
        return TICK_MS;

    struct error err;
    enum status status = write_back(dir, false, began, &err);
    if (status == STATUS_OK || status == STATUS_BROKEN || status == STATUS_INTERRUPTED)
        return status == STATUS_OK ? TICK_MS : RECONNECT_MS;
    if (!dir->has_warned)
        note(dir, "not all files have been returned, and they will be tried again: %s", err.message);
    dir->has_warned = true;
    return writeback_is_due(&dir->index) ? RETRY_MS : TICK_MS;
}

/* inotify's events tell which files were renamed into place, and a scan misses nothing. */
static void list_everything(struct working_dir *dir)
{
    index_refresh(&dir->index);
    index_scan(&dir->index);
}

/* Moves the files to kept/, and returns their new path, which the caller frees. */
static char *move_to_kept(struct working_dir *dir)
{
    FileList *pending = pending_list_create(&dir->origin, &dir->index, &dir->open_files);
    char *kept = work_folder_keep(dir->settings->work, dir->job, pending);
    message_free(pending);
    return kept;
}

static int64_t sync_final(struct working_dir *dir)
{
    struct error err;
    int64_t began = before_now();
    list_everything(dir);
    dir->was_written |= dir->index.pending.count > 0;
    enum status status = write_back(dir, true, began, &err);
    if (status == STATUS_BROKEN || status == STATUS_INTERRUPTED)
        return RECONNECT_MS;

    dir->is_filled = false;
    if (status != STATUS_OK || dir->index.unreadable.message[0]) {
        char *kept = move_to_kept(dir);
        error_format(&dir->failure, "node %s could not return all the job's files, and keeps them in %s: %s",
                     dir->settings->node, kept,
                     status != STATUS_OK ? err.message : dir->index.unreadable.message);
        fprintf(stderr, "job %u: %s\n", dir->job, dir->failure.message);
        index_free(&dir->index);
        dir->is_kept = path_exists(dir->path);
        free(kept);
    }
    return DONE;
}

static int64_t work_on(struct working_dir *dir, enum dir_phase phase)
{
    if (phase == DIR_OPENING)
        return fill(dir);
    if (phase == DIR_OPEN)
        return sync_changes(dir);
    if (phase == DIR_CLOSING && dir->is_filled)
        return sync_final(dir);
    if (phase == DIR_CLOSING)
        dir->failure.message[0] = '\0';
    if (phase == DIR_REMOVING)
        index_free(&dir->index); /* for many files, that would hold up the agent's heartbeats */
    if (phase == DIR_REMOVING && !dir->is_kept)
        work_folder_remove(dir->settings->work, dir->job);
    return DONE;
}

static enum dir_phase phase_after(const struct working_dir *dir, enum dir_phase phase)
{
    return phase == DIR_REMOVING                    ? DIR_REMOVED
           : phase == DIR_OPENING && dir->is_filled ? DIR_OPEN
                                                    : DIR_CLOSED;
}

static void run(void *context)
{
    struct working_dir *dir = context;
    struct helper_thread *helper = &dir->helper;
    file_access_assume(working_dir_account(dir));
    pthread_mutex_lock(&helper->lock);
    for (enum dir_phase phase; (phase = dir->phase) != DIR_REMOVED && !helper->is_quitting;) {
        pthread_mutex_unlock(&helper->lock);
        int64_t sleep_ms = work_on(dir, phase);
        pthread_mutex_lock(&helper->lock);
        if (dir->phase != phase)
            continue;
        if (sleep_ms != DONE || phase == DIR_CLOSED) {
            helper_sleep(helper, sleep_ms);
        } else {
            dir->phase = phase_after(dir, phase);
            eventfd_write(dir->settings->event_fd, 1);
        }
    }
    pthread_mutex_unlock(&helper->lock);
}

enum status working_dir_create(const struct dir_settings *settings, uint32_t job, struct account account,
                               struct working_dir **out, struct error *err)
{
    struct working_dir *dir = memory_new(1, sizeof *dir);
    dir->settings = settings;
    dir->account = account;
    dir->index.root = dir->path = work_folder_job(settings->work, job);
    dir->is_kept = path_exists(dir->path);
    dir->scratch = work_folder_scratch(settings->work, job);
    open_files_init(&dir->open_files);
    file_origin__init(&dir->origin);
    dir->origin.job = dir->job = job;
    dir->origin.node = (char *)settings->node;

    enum status status = helper_start(&dir->helper, settings->contact, run, dir, err);
    if (status == STATUS_OK)
        *out = dir;
    else
        working_dir_destroy(dir);
    return status;
}

static void set_phase(struct working_dir *dir, enum dir_phase phase)
{
    pthread_mutex_lock(&dir->helper.lock);
    dir->phase = phase;
    helper_wake(&dir->helper);
    pthread_mutex_unlock(&dir->helper.lock);
}

void working_dir_open(struct working_dir *dir, uint32_t attempt, uint32_t rank)
{
    dir->origin.attempt = dir->attempt = attempt;
    dir->origin.rank = rank;
    set_phase(dir, DIR_OPENING);
}

void working_dir_close(struct working_dir *dir)
{
    set_phase(dir, DIR_CLOSING);
}

void working_dir_remove(struct working_dir *dir)
{
    set_phase(dir, DIR_REMOVING);
}

void working_dir_take_notes(struct working_dir *dir, struct text *out)
{
    pthread_mutex_lock(&dir->helper.lock);
    text_append(out, dir->notes.data, dir->notes.length);
    text_free(&dir->notes);
    pthread_mutex_unlock(&dir->helper.lock);
}

void working_dir_destroy(struct working_dir *dir)
{
    helper_join(&dir->helper);
    if (dir->is_filled)
        list_everything(dir);
    if (dir->is_filled && dir->index.pending.count + dir->index.unreadable.message[0] > 0) {
        char *kept = move_to_kept(dir);
        fprintf(stderr, "job %u: its files are kept in %s, until this node can return them\n", dir->job,
                kept);
        free(kept);
    } else if (!dir->is_kept && dir->phase != DIR_REMOVED) {
        work_folder_remove(dir->settings->work, dir->job);
    }

    index_free(&dir->index);
    open_files_free(&dir->open_files);
    text_free(&dir->notes);
    account_free(&dir->account);
    free(dir->scratch);
    free(dir->path);
    free(dir);
}
