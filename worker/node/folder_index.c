#include "worker/node/folder_index.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "rpc/files/entry.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

/* The pause after a scan, as a multiple of its duration: when an event caused the scan, and when we poll. */
enum { PAUSE_AFTER_EVENT = 4, PAUSE_WHEN_POLLING = 200, MIN_POLLING_MS = 1000 };

struct file_version file_version_of(const struct stat *info)
{
    return (struct file_version){info->st_mode, info->st_ino, info->st_size,
                                 timespec_nanoseconds(info->st_mtim), timespec_nanoseconds(info->st_ctim)};
}

/* A folder's times change with its contents, so only its mode counts. */
bool file_versions_are_equal(const struct file_version *a, const struct file_version *b)
{
    return a->mode == b->mode &&
           (S_ISDIR(a->mode) || (a->inode == b->inode && a->bytes == b->bytes && a->modified == b->modified &&
                                 a->changed == b->changed));
}

static void update_pending(struct folder_index *index, const char *name, struct indexed_file *file)
{
    if (!file_versions_are_equal(&file->local, &file->stored) ||
        (!file->local.mode && file->stored_partial.mode)) {
        string_map_put(&index->pending, name)->value = file;
        return;
    }

    string_map_remove(&index->pending, name);
    if (!file->local.mode) {
        free(file);
        string_map_remove(&index->files, name);
    }
}

void index_mark_stored(struct folder_index *index, const char *name, struct file_version stored)
{
    struct indexed_file *file = string_map_get(&index->files, name);
    *file = (struct indexed_file){stored, stored, .was_written = true, file->scan,
                                  .is_volatile = file->is_volatile && stored.bytes > SMALL_FILE_BYTES};
    update_pending(index, name, file);
}

void index_mark_pending(struct folder_index *index, const char *name, bool has_another)
{
    struct indexed_file *file = string_map_get_or_create(&index->files, name, sizeof *file);
    file->stored = (struct file_version){.mode = has_another ? S_IFREG : 0};
    update_pending(index, name, file);
}

static void note_gone(struct folder_index *index, const char *name)
{
    struct indexed_file *file = string_map_get(&index->files, name);
    if (!file || !file->local.mode)
        return;

    /* A removal waits until every node has begun to write back the files that came before it. */
    enum { REMOVAL_DELAY_MS = 2500 };
    file->local = (struct file_version){0};
    file->due = clock_milliseconds() + REMOVAL_DELAY_MS;
    update_pending(index, name, file);
}

static void watch_folder(struct folder_index *index, const char *name)
{
    static const uint32_t events = IN_CREATE | IN_DELETE | IN_MOVE | IN_MODIFY | IN_CLOSE_WRITE | IN_ATTRIB |
                                   IN_ONLYDIR | IN_DONT_FOLLOW | IN_EXCL_UNLINK;
    char *path = path_join(index->root, name);
    int watch = index->is_watched ? inotify_add_watch(index->notifier, path, events) : -1;
    index->is_watched &= watch >= 0 || errno == ENOENT || errno == ENOTDIR;
    free(path);
    if (watch < 0)
        return;

    while (index->watched_count <= (size_t)watch)
        *APPEND(index->watched, index->watched_count) = NULL;
    free(index->watched[watch]);
    index->watched[watch] = string_format("%s%s", name, *name ? "/" : "");
}

/* A folder is watched before it is read, so nothing in it is missed. */
static bool note_present(void *context, const char *name, const struct stat *info)
{
    struct folder_index *index = context;
    if (!mode_travels(info->st_mode) || strcmp(basename(name), "__pycache__") == 0) {
        note_gone(index, name);
        return false;
    }

    struct indexed_file *file = string_map_get_or_create(&index->files, name, sizeof *file);
    file->was_renamed &= file->local.modified == timespec_nanoseconds(info->st_mtim);
    file->local = file_version_of(info);
    file->scan = index->scans;
    file->due = 0;
    if (file->local.changed < index->stored_before)
        file->stored = file->local;
    update_pending(index, name, file);
    if (S_ISDIR(info->st_mode))
        watch_folder(index, name);
    return true;
}

/* If part of the folder could not be read, no file is taken to be removed. */
void index_scan(struct folder_index *index)
{
    int64_t began = clock_nanoseconds();
    index->scans++;
    index->needs_scan = false;
    index->unreadable.message[0] = '\0';
    watch_folder(index, "");
    if (tree_walk(index->root, "", note_present, index, &index->unreadable) == STATUS_OK) {
        struct map_item **items = string_map_items(&index->files);
        for (struct map_item **item = items; *item; item++)
            if (((const struct indexed_file *)(*item)->value)->scan != index->scans)
                note_gone(index, (*item)->key);
        free(items);
    }

    int64_t pause_ms = (clock_nanoseconds() - began) *
                       (index->is_watched ? PAUSE_AFTER_EVENT : PAUSE_WHEN_POLLING) / 1000000;
    index->next_scan =
        clock_milliseconds() + (index->is_watched || pause_ms > MIN_POLLING_MS ? pause_ms : MIN_POLLING_MS);
}

void index_build(struct folder_index *index, int64_t stored_before, bool watches)
{
    index_free(index);
    index->notifier = watches ? inotify_init1(IN_NONBLOCK | IN_CLOEXEC) : -1;
    index->is_watched = index->has_notifier = index->notifier >= 0;
    index->stored_before = stored_before;
    index_scan(index);
    index->stored_before = 0;
}

/* A name's value is the uint32_t mask of its latest event that brought it new contents, if any did. */
static void take_event(struct folder_index *index, const struct inotify_event *event,
                       struct string_map *names)
{
    char **folder =
        event->wd >= 0 && (size_t)event->wd < index->watched_count ? &index->watched[event->wd] : NULL;
    bool is_folder = event->mask & IN_ISDIR;
    index->needs_scan |= event->mask & IN_Q_OVERFLOW || (is_folder && event->mask & IN_MOVED_FROM);
    if (folder && event->mask & IN_IGNORED) {
        free(*folder);
        *folder = NULL;
    } else if (folder && *folder && event->len > 0) {
        char *name = string_format("%s%s", *folder, event->name);
        uint32_t *mask = string_map_get_or_create(names, name, sizeof *mask);
        if (event->mask & (IN_CREATE | IN_MOVED_TO) || (event->mask & IN_MODIFY && !is_folder))
            *mask = event->mask;
        free(name);
    }
}

static void read_events(struct folder_index *index, struct string_map *names)
{
    enum { MAX_READS = 64 }; /* a job can make events faster than we read them */
    _Alignas(struct inotify_event) char events[64 << 10];
    ssize_t length;
    for (int i = 0; i < MAX_READS && (length = read(index->notifier, events, sizeof events)) > 0; i++) {
        for (char *at = events; at < events + length;) {
            const struct inotify_event *event = (void *)at;
            take_event(index, event, names);
            at += sizeof *event + event->len;
        }
    }
}

static bool is_in_a_folder(const struct folder_index *index, const char *name)
{
    char *folder = path_folder(name);
    const struct indexed_file *parent = string_map_get(&index->files, folder);
    bool is_in_one = !strchr(name, '/') || (parent && S_ISDIR(parent->local.mode));
    free(folder);
    return is_in_one;
}

static void stat_name(struct folder_index *index, const char *name, bool is_new_folder)
{
    struct stat info;
    char *path = path_join(index->root, name);
    bool is_reachable = is_in_a_folder(index, name);
    if (is_reachable && lstat(path, &info) == 0) {
        if (note_present(index, name, &info) && is_new_folder)
            tree_walk(index->root, name, note_present, index, &(struct error){0});
    } else if (!is_reachable || errno == ENOENT || errno == ENOTDIR) {
        note_gone(index, name);
    }
    free(path);
}

bool index_refresh(struct folder_index *index)
{
    struct string_map names = {0};
    if (index->has_notifier)
        read_events(index, &names);
    bool has_changes = names.count > 0 || index->needs_scan;

    bool scans = (index->needs_scan || !index->is_watched) && clock_milliseconds() >= index->next_scan;
    if (scans)
        index_scan(index);

    struct map_item **items = string_map_items(&names);
    for (struct map_item **item = items; *item; item++) {
        uint32_t mask = *(uint32_t *)(*item)->value;
        if (!scans && !index->needs_scan)
            stat_name(index, (*item)->key, mask & IN_ISDIR);
        struct indexed_file *file = mask ? string_map_get(&index->files, (*item)->key) : NULL;
        if (file)
            file->was_renamed = index->is_watched && !index->needs_scan && mask & IN_MOVED_TO;
    }
    free(items);
    string_map_free(&names, free);
    return has_changes;
}

void index_stop_watching(struct folder_index *index)
{
    if (index->has_notifier)
        close(index->notifier);
    strings_free(&(struct strings){index->watched, index->watched_count});
    index->watched = NULL;
    index->watched_count = 0;
    index->has_notifier = index->is_watched = false;
}

void index_free(struct folder_index *index)
{
    index_stop_watching(index);
    string_map_free(&index->pending, NULL);
    string_map_free(&index->files, free);
    *index = (struct folder_index){.root = index->root};
}
