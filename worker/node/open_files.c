#include "worker/node/open_files.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/procfs.h"
#include "rpc/files/entry.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define MILLISECONDS(count) (INT64_C(1000000) * (count))
#define LONG_OPEN MILLISECONDS(5000)
#define LAST_WRITE MILLISECONDS(100)      /* whoever writes that long after a signal has survived it */
#define TIME_TO_REPORT MILLISECONDS(1000) /* from a writer's death until we know of it */
#define TIME_TO_FAIL MILLISECONDS(5000)   /* from an error in a save until the program has exited */

/* Times are Unix nanoseconds. */
struct open_file {
    pid_t writer;
    bool is_open, only_appends, is_read_too;
    bool is_log;                   /* though it was not opened for appending */
    int64_t first_seen, last_seen; /* open */
    int64_t doubt_until;           /* its writer is gone, and may have been killed */
    int64_t cut_until; /* it was open at a signal or a death, so writes until then prove nothing */
};

/* The clock that dates files, so whatever is written later has no earlier date. */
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
    free(open_files->keepers);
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
    open_files->keeper_count = 0;
    open_files->signalled_at = open_files->failure_until = 0;
    pthread_mutex_unlock(&open_files->lock);
    free(real);
}

void open_files_add_keeper(struct open_files *open_files, pid_t supervisor)
{
    pthread_mutex_lock(&open_files->lock);
    *APPEND(open_files->keepers, open_files->keeper_count) = supervisor;
    pthread_mutex_unlock(&open_files->lock);
}

struct look {
    struct open_files *open_files;
    struct string_map found; /* of the open_files that are open now */
};

static struct open_file *record_of(struct open_files *open_files, const char *name)
{
    return string_map_get_or_create(&open_files->files, name, sizeof(struct open_file));
}

static void note_writer(void *context, pid_t pid, const char *name, int flags)
{
    struct look *look = context;
    struct open_file *file = record_of(look->open_files, name);
    bool is_first = !string_map_get(&look->found, name);
    string_map_put(&look->found, name)->value = file;

    if (!file->is_open)
        *file = (struct open_file){.is_open = true, .first_seen = look->open_files->looked_at};
    file->last_seen = look->open_files->looked_at;
    file->writer = pid;
    file->only_appends = (is_first || file->only_appends) && flags & O_APPEND;
    file->is_read_too = (is_first || file->is_read_too) && (flags & O_ACCMODE) == O_RDWR;
}

/* A writer that lives has closed the file itself. Returns whether there is still something to remember. */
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

static void look_around(struct open_files *open_files)
{
    struct look look = {.open_files = open_files};
    open_files->looked_at = file_time();
    struct process_list processes = procfs_list_descendants(open_files->keepers, open_files->keeper_count);
    for (size_t i = 0; i < processes.count; i++)
        procfs_visit_written_files(processes.items[i].pid, open_files->prefix, note_writer, &look);

    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        if (!string_map_get(&look.found, (*item)->key) &&
            !note_closed((*item)->value, &processes, open_files->looked_at)) {
            free((*item)->value);
            string_map_remove(&open_files->files, (*item)->key);
        }
    }
    free(items);
    string_map_free(&look.found, NULL);
    free(processes.items);
}

int64_t open_files_look(struct open_files *open_files)
{
    pthread_mutex_lock(&open_files->lock);
    look_around(open_files);
    int64_t looked_at = open_files->looked_at;
    pthread_mutex_unlock(&open_files->lock);
    return looked_at;
}

static bool has_been_open_long(const struct open_file *file)
{
    return file->last_seen - file->first_seen > LONG_OPEN;
}

/* Logs and databases are kept open by design, and made to outlast their programs. */
static bool is_fragile(const struct open_file *file)
{
    return !file->only_appends && !file->is_log && !(file->is_read_too && has_been_open_long(file));
}

void open_files_note_signal(struct open_files *open_files)
{
    pthread_mutex_lock(&open_files->lock);
    look_around(open_files);
    int64_t now = open_files->signalled_at = file_time();
    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        struct open_file *file = (*item)->value;
        if (file->is_open && is_fragile(file))
            file->cut_until = now + LAST_WRITE;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

void open_files_note_end(struct open_files *open_files, pid_t pid, int exit_code, bool was_signalled)
{
    enum { FIRST_SIGNAL_CODE = 129, LAST_SIGNAL_CODE = 192 };
    bool was_killed = exit_code >= FIRST_SIGNAL_CODE && exit_code <= LAST_SIGNAL_CODE;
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
        else if (was_killed && !was_signalled && (file->is_open || file->doubt_until) && is_fragile(file))
            file->cut_until = when + LAST_WRITE;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

static int64_t missing_bytes(const struct indexed_file *file, const struct stamp *now)
{
    return S_ISREG(file->whole.mode) ? file->whole.bytes - now->bytes : 0;
}

/* Snapshots of one job have much the same size. */
static bool is_shorter(const struct indexed_file *file, const struct stamp *now)
{
    int64_t quarter = file->whole.bytes / 4;
    return missing_bytes(file, now) > (quarter < SMALL_FILE_BYTES ? quarter : SMALL_FILE_BYTES);
}

void open_files_note_changes(struct open_files *open_files, const struct folder_index *index)
{
    struct map_item **items = string_map_items(&index->pending);
    pthread_mutex_lock(&open_files->lock);
    for (struct map_item **item = items; *item; item++) {
        const struct indexed_file *file = (*item)->value;
        if (!S_ISDIR(file->seen.mode) && file->seen.changed > open_files->latest_finish &&
            !is_shorter(file, &file->seen) && !string_map_get(&open_files->files, (*item)->key))
            open_files->latest_finish = file->seen.changed;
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

/* Judging */

struct evidence {
    const struct open_files *open_files;
    const char *name;
    struct open_file *record; /* NULL unless it has been seen open */
    struct indexed_file *file;
    const struct stamp *now;
};

static bool has_job_gone_on(const struct evidence *of)
{
    int64_t finish = of->open_files->latest_finish;
    return finish >= of->now->changed && (!of->record || finish > of->record->last_seen);
}

/* A compressed snapshot may be a little shorter, but a handler may write something after one that is not
 * whole. */
static bool looks_truncated(const struct evidence *of)
{
    enum { MOST_VARIATION = 32 }; /* one part in so many */
    return is_shorter(of->file, of->now) &&
           (missing_bytes(of->file, of->now) > of->file->whole.bytes / MOST_VARIATION ||
            !has_job_gone_on(of));
}

/* Text is of use up to any line, so long as it displaces nothing. */
static bool can_be_a_log(const struct evidence *of)
{
    if (of->file->whole.mode)
        return false;

    unsigned char tail[64];
    char *path = string_format("%s%s", of->open_files->prefix, of->name);
    size_t size = (size_t)of->now->bytes, length = size_min(size, sizeof tail);
    bool is_text =
        length > 0 && file_read_at(path, size - length, tail, length) == length && tail[length - 1] == '\n';
    for (size_t i = 0; is_text && i < length; i++)
        is_text = !iscntrl(tail[i]) || isspace(tail[i]);
    free(path);
    return is_text;
}

static enum file_state judge_open(const struct evidence *of)
{
    struct open_file *record = of->record;
    record->is_log |= has_been_open_long(record) && can_be_a_log(of);
    if ((record->only_appends || record->is_log) && missing_bytes(of->file, of->now) <= 0)
        return FILE_APPENDED;
    return has_been_open_long(record) ? FILE_UNFINISHED : FILE_OPENED;
}

static bool was_cut_off(const struct evidence *of)
{
    const struct open_files *open_files = of->open_files;
    const struct open_file *record = of->record;
    bool was_interrupted = record && record->cut_until;
    bool is_of_a_failure =
        of->now->modified > open_files->failure_from && of->now->modified <= open_files->failure_until;
    if (looks_truncated(of))
        return was_interrupted || is_of_a_failure;
    if (!was_interrupted || of->now->changed > record->cut_until || has_job_gone_on(of))
        return false;

    bool was_kept_open =
        record->first_seen && (has_been_open_long(record) || open_files->latest_finish > record->first_seen);
    return !was_kept_open || !can_be_a_log(of);
}

/* A program that fails in a save closes the file first, so one that has shrunk waits for the news. */
static bool is_in_doubt(const struct evidence *of)
{
    int64_t now = file_time();
    if (!looks_truncated(of))
        return of->record && of->record->doubt_until && !has_job_gone_on(of);
    if (!of->file->shrank_at)
        of->file->shrank_at = now;
    return now - of->file->shrank_at <
           (of->file->whole.bytes > SMALL_FILE_BYTES ? TIME_TO_FAIL : TIME_TO_REPORT);
}

enum file_state open_files_judge(struct open_files *open_files, const char *name, struct indexed_file *file,
                                 const struct stamp *now, bool are_all_gone)
{
    pthread_mutex_lock(&open_files->lock);
    struct evidence evidence = {open_files, name, string_map_get(&open_files->files, name), file, now};
    enum file_state state = FILE_FINISHED;
    if (evidence.record && evidence.record->is_open && !are_all_gone)
        state = judge_open(&evidence);
    else if (!file->was_renamed && was_cut_off(&evidence))
        state = FILE_UNFINISHED;
    else if (!file->was_renamed && !are_all_gone && is_in_doubt(&evidence))
        state = FILE_IN_DOUBT;
    pthread_mutex_unlock(&open_files->lock);
    return state;
}
