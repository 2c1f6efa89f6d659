#include "worker/node/open_files.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/procfs.h"
#include "base/signals.h"
#include "rpc/files/entry.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define MILLISECONDS(count) (INT64_C(1000000) * (count))
#define LONG_OPEN MILLISECONDS(5000)
#define LAST_WRITE MILLISECONDS(100)      /* a process that writes this long after a signal survived it */
#define TIME_TO_REPORT MILLISECONDS(1000) /* from a writer's death until we know of it */
#define TIME_TO_FAIL MILLISECONDS(5000)   /* from an error in a save until the program has exited */

/* Times are Unix nanoseconds. */
struct open_file {
    pid_t writer;
    bool is_open, only_appends, is_read_too;
    bool is_log;                   /* it behaves as one, though not opened with O_APPEND */
    int64_t first_seen, last_seen; /* when scans found it open */
    int64_t doubt_until;           /* its writer is gone, and may have been killed */
    int64_t cut_until; /* it was open at a signal or a death, so writes until then prove nothing */
};

/* The clock that the kernel uses for file times, so a later write never has an earlier time. */
static int64_t file_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return timespec_nanoseconds(now);
}

void open_files_init(struct open_files *open_files)
{
    *open_files = (struct open_files){.lock = PTHREAD_MUTEX_INITIALIZER};
}

void open_files_free(struct open_files *open_files)
{
    string_map_free(&open_files->files, free);
    free(open_files->supervisors);
    free(open_files->prefix);
}

void open_files_reset(struct open_files *open_files, const char *directory)
{
    char *real = realpath(directory, NULL);
    pthread_mutex_lock(&open_files->lock);
    string_map_free(&open_files->files, free);
    free(open_files->prefix);
    open_files->has_ended_early = false;
    open_files->prefix = string_format("%s/", real ? real : directory);
    open_files->supervisor_count = 0;
    open_files->signalled_at = open_files->failure_until = 0;
    pthread_mutex_unlock(&open_files->lock);
    free(real);
}

void open_files_add_supervisor(struct open_files *open_files, pid_t supervisor)
{
    pthread_mutex_lock(&open_files->lock);
    *APPEND(open_files->supervisors, open_files->supervisor_count) = supervisor;
    pthread_mutex_unlock(&open_files->lock);
}

struct scan {
    struct open_files *open_files;
    struct string_map found; /* the records of the files that are open now */
};

static struct open_file *record_of(struct open_files *open_files, const char *name)
{
    return string_map_get_or_create(&open_files->files, name, sizeof(struct open_file));
}

static void note_writer(void *context, pid_t pid, const char *name, int flags)
{
    struct scan *scan = context;
    struct open_file *file = record_of(scan->open_files, name);
    bool is_first = !string_map_get(&scan->found, name);
    string_map_put(&scan->found, name)->value = file;

    if (!file->is_open)
        *file = (struct open_file){.is_open = true, .first_seen = scan->open_files->scanned_at};
    file->last_seen = scan->open_files->scanned_at;
    file->writer = pid;
    file->only_appends = (is_first || file->only_appends) && flags & O_APPEND;
    file->is_read_too = (is_first || file->is_read_too) && (flags & O_ACCMODE) == O_RDWR;
}

/* If the writer is alive, it closed the file itself. Returns whether the record is still needed. */
static bool note_closed(struct open_file *file, const struct process_list *processes, int64_t now)
{
    const struct process_info *writer = process_list_find(processes, file->writer);
    bool was_in_doubt = file->doubt_until > 0;
    if ((file->is_open && (!writer || writer->state != PROCESS_ALIVE)) ||
        (was_in_doubt && writer && writer->state == PROCESS_DYING))
        file->doubt_until = file->only_appends || file->is_log ? 0 : now + TIME_TO_REPORT;
    else if (file->doubt_until <= now)
        file->doubt_until = 0;
    file->is_open = false;
    return file->doubt_until || file->cut_until;
}

static void scan_processes(struct open_files *open_files)
{
    struct scan scan = {.open_files = open_files};
    open_files->scanned_at = file_time();
    struct process_list processes =
        procfs_list_descendants(open_files->supervisors, open_files->supervisor_count);
    for (size_t i = 0; i < processes.count; i++)
        procfs_visit_written_files(processes.items[i].pid, open_files->prefix, note_writer, &scan);

    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        if (!string_map_get(&scan.found, (*item)->key) &&
            !note_closed((*item)->value, &processes, open_files->scanned_at)) {
            free((*item)->value);
            string_map_remove(&open_files->files, (*item)->key);
        }
    }
    free(items);
    string_map_free(&scan.found, NULL);
    free(processes.items);
}

int64_t open_files_scan(struct open_files *open_files)
{
    pthread_mutex_lock(&open_files->lock);
    scan_processes(open_files);
    int64_t scanned_at = open_files->scanned_at;
    pthread_mutex_unlock(&open_files->lock);
    return scanned_at;
}

static bool has_been_open_long(const struct open_file *file)
{
    return file->last_seen - file->first_seen > LONG_OPEN;
}

/* Whether a kill can corrupt the file. Logs and databases are kept open by design, and survive their
 * programs. */
static bool is_corruptible(const struct open_file *file)
{
    return !file->only_appends && !file->is_log && !(file->is_read_too && has_been_open_long(file));
}

void open_files_note_signal(struct open_files *open_files)
{
    pthread_mutex_lock(&open_files->lock);
    scan_processes(open_files);
    int64_t now = open_files->signalled_at = file_time();
    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        struct open_file *file = (*item)->value;
        if (file->is_open && is_corruptible(file))
            file->cut_until = now + LAST_WRITE;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

void open_files_note_end(struct open_files *open_files, pid_t pid, int exit_code, bool was_signalled)
{
    bool was_killed = exit_signal(exit_code) != 0;
    pthread_mutex_lock(&open_files->lock);
    open_files->has_ended_early = was_signalled || exit_code != 0;
    int64_t when = was_signalled ? open_files->signalled_at : file_time();
    if (exit_code != 0) {
        int64_t from = when - (was_signalled ? TIME_TO_REPORT : TIME_TO_FAIL);
        bool is_same_failure = from <= open_files->failure_until;
        if (!is_same_failure || from < open_files->failure_from)
            open_files->failure_from = from;
        if (when + LAST_WRITE > open_files->failure_until)
            open_files->failure_until = when + LAST_WRITE;
    }

    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        struct open_file *file = (*item)->value;
        if (exit_code == 0 && file->writer == pid && file->cut_until) /* it has survived the signal */
            file->cut_until = open_files->signalled_at - 1;
        else if (was_killed && !was_signalled && (file->is_open || file->doubt_until) && is_corruptible(file))
            file->cut_until = when + LAST_WRITE;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

static int64_t missing_bytes(const struct indexed_file *file, const struct file_version *now)
{
    return S_ISREG(file->stored.mode) ? file->stored.bytes - now->bytes : 0;
}

/* A job's checkpoints have much the same size, so one that is much shorter is suspect. */
static bool is_shorter(const struct indexed_file *file, const struct file_version *now)
{
    int64_t quarter = file->stored.bytes / 4;
    return missing_bytes(file, now) > (quarter < SMALL_FILE_BYTES ? quarter : SMALL_FILE_BYTES);
}

void open_files_note_changes(struct open_files *open_files, const struct folder_index *index)
{
    struct map_item **items = string_map_items(&index->pending);
    pthread_mutex_lock(&open_files->lock);
    for (struct map_item **item = items; *item; item++) {
        const struct indexed_file *file = (*item)->value;
        if (!S_ISDIR(file->local.mode) && file->local.changed > open_files->latest_finish &&
            !is_shorter(file, &file->local) && !string_map_get(&open_files->files, (*item)->key))
            open_files->latest_finish = file->local.changed;
    }
    pthread_mutex_unlock(&open_files->lock);
    free(items);
}

void open_files_note_cut_off(struct open_files *open_files, const char *name)
{
    pthread_mutex_lock(&open_files->lock);
    *record_of(open_files, name) = (struct open_file){.last_seen = INT64_MAX, .cut_until = INT64_MAX};
    open_files->has_ended_early = true;
    pthread_mutex_unlock(&open_files->lock);
}

/* Classifying */

struct evidence {
    const struct open_files *open_files;
    const char *name;
    struct open_file *record; /* NULL unless it has been seen open */
    struct indexed_file *file;
    const struct file_version *now;
};

static bool has_job_gone_on(const struct evidence *evidence)
{
    int64_t finish = evidence->open_files->latest_finish;
    return finish >= evidence->now->changed && (!evidence->record || finish > evidence->record->last_seen);
}

/* A compressed checkpoint may be a little shorter, so a small loss counts only if the job finished no other
 * file afterwards. A large loss always counts, since a signal handler may write another file after a
 * truncated one. */
static bool looks_truncated(const struct evidence *evidence)
{
    enum { MAX_VARIATION = 32 }; /* one part in so many */
    return is_shorter(evidence->file, evidence->now) &&
           (missing_bytes(evidence->file, evidence->now) > evidence->file->stored.bytes / MAX_VARIATION ||
            !has_job_gone_on(evidence));
}

/* A text file is useful up to any line, so long as it replaces no finished version. */
static bool can_be_a_log(const struct evidence *evidence)
{
    if (evidence->file->stored.mode)
        return false;

    unsigned char tail[64];
    char *path = string_format("%s%s", evidence->open_files->prefix, evidence->name);
    size_t size = (size_t)evidence->now->bytes, length = size_min(size, sizeof tail);
    bool is_text =
        length > 0 && file_read_at(path, size - length, tail, length) == length && tail[length - 1] == '\n';
    for (size_t i = 0; is_text && i < length; i++)
        is_text = !iscntrl(tail[i]) || isspace(tail[i]);
    free(path);
    return is_text;
}

static enum file_state classify_open(const struct evidence *evidence)
{
    struct open_file *record = evidence->record;
    record->is_log |= has_been_open_long(record) && can_be_a_log(evidence);
    if ((record->only_appends || record->is_log) && missing_bytes(evidence->file, evidence->now) <= 0)
        return FILE_APPENDED;
    return has_been_open_long(record) ? FILE_UNFINISHED : FILE_OPENED;
}

static bool was_cut_off(const struct evidence *evidence)
{
    const struct open_files *open_files = evidence->open_files;
    const struct open_file *record = evidence->record;
    bool was_interrupted = record && record->cut_until;
    bool is_of_a_failure = evidence->now->modified > open_files->failure_from &&
                           evidence->now->modified <= open_files->failure_until;
    if (looks_truncated(evidence))
        return was_interrupted || is_of_a_failure;
    if (!was_interrupted || evidence->now->changed > record->cut_until || has_job_gone_on(evidence))
        return false;

    bool was_kept_open =
        record->first_seen && (has_been_open_long(record) || open_files->latest_finish > record->first_seen);
    return !was_kept_open || !can_be_a_log(evidence);
}

/* A program that fails in a save closes the file first, so a file that has shrunk waits until we know how the
 * program ended. */
static bool is_in_doubt(const struct evidence *evidence)
{
    int64_t now = file_time();
    if (!looks_truncated(evidence))
        return evidence->record && evidence->record->doubt_until && !has_job_gone_on(evidence);
    if (!evidence->file->shrank_at)
        evidence->file->shrank_at = now;
    return now - evidence->file->shrank_at <
           (evidence->file->stored.bytes > SMALL_FILE_BYTES ? TIME_TO_FAIL : TIME_TO_REPORT);
}

enum file_state open_files_classify(struct open_files *open_files, const char *name,
                                    struct indexed_file *file, const struct file_version *now,
                                    bool are_all_gone)
{
    pthread_mutex_lock(&open_files->lock);
    struct evidence evidence = {open_files, name, string_map_get(&open_files->files, name), file, now};
    enum file_state state = FILE_FINISHED;
    if (evidence.record && evidence.record->is_open && !are_all_gone)
        state = classify_open(&evidence);
    else if (!file->was_renamed && was_cut_off(&evidence))
        state = FILE_UNFINISHED;
    else if (!file->was_renamed && !are_all_gone && is_in_doubt(&evidence))
        state = FILE_IN_DOUBT;
    pthread_mutex_unlock(&open_files->lock);
    return state;
}
