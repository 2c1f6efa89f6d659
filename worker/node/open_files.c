#include "worker/node/open_files.h"

#include "base/memory.h"
#include "base/procfs.h"
#include "rpc/files/entry.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define MILLISECONDS(count) (INT64_C(1000000) * (count))
#define LONG_OPEN MILLISECONDS(5000)
#define DOUBT MILLISECONDS(1000)        /* by when the death of a writer's program has been reported */
#define LAST_WRITE MILLISECONDS(100)    /* whoever writes that long after a signal has survived it */
#define LAST_MOMENTS MILLISECONDS(1000) /* in which a file may have been opened unseen */

/* Times are Unix nanoseconds. */
struct open_file {
    pid_t writer;
    bool is_open, only_appends, is_read_too;
    int64_t opened, modified; /* when it was first seen open, and its date when it last was */
    int64_t doubt_until;
    int64_t cut_until;       /* a version that is dated no later was cut off */
    bool outlived_a_failure; /* of a program that exited by itself, and so may or may not have closed it */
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
    open_files->prefix = string_format("%s/", real ? real : directory);
    open_files->keeper_count = 0;
    open_files->signalled_at = open_files->killed_at = 0;
    pthread_mutex_unlock(&open_files->lock);
    free(real);
}

void open_files_add_keeper(struct open_files *open_files, pid_t keeper)
{
    pthread_mutex_lock(&open_files->lock);
    *APPEND(open_files->keepers, open_files->keeper_count) = keeper;
    pthread_mutex_unlock(&open_files->lock);
}

struct look {
    struct open_files *open_files;
    struct string_map found; /* of the open_files that are open now */
};

static void note_writer(void *context, pid_t pid, const char *name, int flags, const struct stat *info)
{
    struct look *look = context;
    struct map_item *item = string_map_put(&look->open_files->files, name);
    struct open_file *file = item->value = item->value ? item->value : memory_new(1, sizeof *file);
    bool is_first = !string_map_get(&look->found, name);
    string_map_put(&look->found, name)->value = file;

    file->opened = file->is_open ? file->opened : look->open_files->looked_at;
    file->is_open = true;
    file->writer = pid;
    file->modified = timespec_nanoseconds(info->st_mtim);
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
        file->doubt_until = file->only_appends ? 0 : now + DOUBT;
    else if (file->doubt_until <= now)
        file->doubt_until = 0;
    file->is_open = false;
    return file->doubt_until || file->cut_until || file->outlived_a_failure;
}

static void look_around(struct open_files *open_files)
{
    struct look look = {.open_files = open_files};
    open_files->looked_at = file_time();
    open_files->is_any_dying = false;
    struct process_list processes = procfs_list_descendants(open_files->keepers, open_files->keeper_count);
    for (size_t i = 0; i < processes.count; i++) {
        open_files->is_any_dying |= processes.items[i].state == PROCESS_DYING;
        procfs_visit_written_files(processes.items[i].pid, open_files->prefix, note_writer, &look);
    }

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

/* Logs and databases are kept open by design, and made to outlast their programs. */
static bool is_fragile(const struct open_file *file, int64_t now)
{
    return !file->only_appends && !(file->is_read_too && now - file->opened > LONG_OPEN);
}

void open_files_note_signal(struct open_files *open_files)
{
    pthread_mutex_lock(&open_files->lock);
    look_around(open_files);
    int64_t now = open_files->signalled_at = file_time();
    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        struct open_file *file = (*item)->value;
        if (file->is_open && is_fragile(file, now))
            file->cut_until = now + LAST_WRITE;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

void open_files_note_end(struct open_files *open_files, pid_t pid, int exit_code, bool was_signalled)
{
    enum { FIRST_SIGNAL_CODE = 129, LAST_SIGNAL_CODE = 192 };
    bool was_killed = exit_code >= FIRST_SIGNAL_CODE && exit_code <= LAST_SIGNAL_CODE;
    int64_t now = file_time();
    pthread_mutex_lock(&open_files->lock);
    if (was_killed)
        open_files->killed_at = was_signalled ? open_files->signalled_at : now;

    struct map_item **items = string_map_items(&open_files->files);
    for (struct map_item **item = items; *item; item++) {
        struct open_file *file = (*item)->value;
        bool was_open = (file->is_open || file->doubt_until) && is_fragile(file, now);
        if (exit_code == 0 && file->writer == pid && file->cut_until) /* it is whole if it was written on */
            file->cut_until = file->modified;
        else if (was_open && was_killed && !was_signalled)
            file->cut_until = now + LAST_WRITE;
        else if (was_open && exit_code != 0 && !was_signalled)
            file->outlived_a_failure = true;
    }
    free(items);
    pthread_mutex_unlock(&open_files->lock);
}

static enum file_state judge(const struct open_files *open_files, const struct open_file *file,
                             const struct stamp *now, const struct stamp *whole, bool are_all_gone)
{
    bool has_shrunk = S_ISREG(whole->mode) && now->bytes < whole->bytes;
    if (file && file->is_open && !are_all_gone) {
        if (file->only_appends && !has_shrunk)
            return FILE_APPENDED;
        return open_files->looked_at - file->opened > LONG_OPEN ? FILE_UNFINISHED : FILE_OPENED;
    }
    if (file && now->changed <= file->cut_until)
        return FILE_UNFINISHED;

    /* Where nobody saw how it was closed, one that has shrunk is suspect. */
    bool was_at_death = (file && file->outlived_a_failure && now->modified == file->modified) ||
                        (now->modified > open_files->killed_at - LAST_MOMENTS &&
                         now->modified <= open_files->killed_at + LAST_WRITE);
    if (has_shrunk && was_at_death)
        return FILE_UNFINISHED;
    bool is_in_doubt = (file && file->doubt_until) || (has_shrunk && open_files->is_any_dying);
    return is_in_doubt && !are_all_gone ? FILE_IN_DOUBT : FILE_FINISHED;
}

enum file_state open_files_judge(struct open_files *open_files, const char *name, const struct stamp *now,
                                 const struct stamp *whole, bool are_all_gone)
{
    pthread_mutex_lock(&open_files->lock);
    enum file_state state =
        judge(open_files, string_map_get(&open_files->files, name), now, whole, are_all_gone);
    pthread_mutex_unlock(&open_files->lock);
    return state;
}
