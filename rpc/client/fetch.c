/* A fetch can be repeated. The folder remembers whose results it has, and how each file was left, so only
 * what differs travels, and nothing that its owner has changed is overwritten. */
#include "base/file.h"
#include "rpc/client/download.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct fetch {
    struct tree tree;
    char *private_folder, *record;
    struct string_map fetched; /* each file as the latest fetch left it */
};

/* NULL if there is nothing of that name. */
static FileEntry *describe_local(struct fetch *fetch, const char *name)
{
    struct stat info;
    char *path = tree_find(&fetch->tree, name);
    FileEntry *entry = path && lstat(path, &info) == 0 ? entry_describe(name, path, &info) : NULL;
    free(path);
    return entry;
}

static bool matches_local(struct fetch *fetch, const FileEntry *entry)
{
    FileEntry *local = entry ? describe_local(fetch, entry->name) : NULL;
    bool matches = local && entry_matches(local, entry);
    message_free(local);
    return matches;
}

/* Renames a file that the user has changed, unless it already equals the new one. */
static enum status back_up_local_changes(struct fetch *fetch, const char *name, const char *staged,
                                         struct error *err)
{
    char *path = tree_find(&fetch->tree, name), *backup = NULL;
    enum status status = STATUS_OK;
    if (path && path_exists(path) && !matches_local(fetch, string_map_get(&fetch->fetched, name)) &&
        !(staged && files_are_equal(path, staged))) {
        for (int number = 1; !backup || path_exists(backup); number++) {
            free(backup);
            backup = string_format("%s.local-%d", path, number);
        }
        if (rename(path, backup) == 0)
            fprintf(stderr, "%s was changed here, and is kept as %s\n", path, basename(backup));
        else
            status = error_set_errno(err, STATUS_FAILED, "write %s", backup);
    }
    free(backup);
    free(path);
    return status;
}

static enum status place_all(struct fetch *fetch, const struct staged_file *files, size_t count,
                             struct error *err)
{
    FileList *placed = message_create(&file_list__descriptor);
    enum status status = STATUS_OK;
    for (const struct staged_file *file = files; status == STATUS_OK && count > 0; file++, count--) {
        status = back_up_local_changes(fetch, file->entry->name, file->path, err);
        if (status == STATUS_OK)
            status = entry_place(&fetch->tree, file->entry, file->path, err);
        FileEntry *local = status == STATUS_OK ? describe_local(fetch, file->entry->name) : NULL;
        if (local)
            *APPEND(placed->entries, placed->n_entries) = local;
    }
    if (status == STATUS_OK && placed->n_entries > 0)
        status = list_file_append(fetch->record, placed, err);
    message_free(placed);
    return status;
}

static enum status place_downloads(void *fetch, const struct file_receiver *receiver, struct error *err)
{
    enum status status = receiver_sync(receiver, err);
    return status == STATUS_OK ? place_all(fetch, receiver->files, receiver->count, err) : status;
}

/* A file that the job has since removed stays here, since it is the user's by now. Only the copies of
 * unfinished files are removed. */
static void handle_removed(struct fetch *fetch, const FileList *list)
{
    for (size_t i = 0; i < list->n_entries; i++) {
        message_free(string_map_get(&fetch->fetched, list->entries[i]->name));
        string_map_remove(&fetch->fetched, list->entries[i]->name);
    }

    const char *example = NULL;
    size_t kept = 0;
    struct map_item **items = string_map_items(&fetch->fetched);
    for (size_t i = fetch->fetched.count; i-- > 0;) {
        const FileEntry *entry = items[i]->value;
        char *path = matches_local(fetch, entry) ? tree_find(&fetch->tree, entry->name) : NULL;
        if (path && strncmp(entry->name, OUTPUT_NODE_FILES, strlen(OUTPUT_NODE_FILES)) == 0) {
            remove(path);
        } else if (path && entry->kind != FILE_KIND__FOLDER) {
            example = entry->name;
            kept++;
        }
        free(path);
    }
    if (kept > 0)
        fprintf(stderr,
                "%s keeps %zu file%s from an earlier fetch that the job has since removed, such as %s\n",
                fetch->tree.root, kept, kept == 1 ? "" : "s", format_quoted(example).string);
    free(items);
}

/* A running job may have pruned a checkpoint since it was listed. */
static void remove_partial_checkpoints(struct fetch *fetch, const FileList *list)
{
    static const char prefix[] = OUTPUT_CHECKPOINTS "/";
    for (size_t i = 0; i < list->n_entries; i++) {
        const char *name = list->entries[i]->name;
        if (strncmp(name, prefix, strlen(prefix)) != 0 || folder_holds(fetch->tree.root, name))
            continue;
        char *step = string_format("%.*s", (int)(strlen(prefix) + strcspn(name + strlen(prefix), "/")), name);
        tree_remove(&fetch->tree, step);
        free(step);
    }
}

static enum status update(struct client *client, struct fetch *fetch, const FileQuery *query,
                          const FileList *list, struct error *err)
{
    struct download download = {*query, .receiver.parent = fetch->private_folder, .place = place_downloads,
                                .context = fetch};
    struct staged_file *others = NULL;
    size_t other_count = 0;
    for (size_t i = 0; i < list->n_entries; i++) {
        FileEntry *entry = list->entries[i];
        if (matches_local(fetch, entry))
            continue;
        if (entry->kind == FILE_KIND__REGULAR)
            strings_add(&download.names, string_copy(entry->name));
        else
            APPEND(others, other_count)->entry = entry;
    }

    enum status status = place_all(fetch, others, other_count, err);
    if (status == STATUS_OK)
        status = client_download_files(client, &download, err);
    if (status == STATUS_OK) {
        remove_partial_checkpoints(fetch, list);
        handle_removed(fetch, list);
    }
    for (size_t i = 0; status == STATUS_OK && i < list->n_entries; i++)
        entry_finish_folder(&fetch->tree, list->entries[i]);
    strings_free(&download.names);
    free(others);
    return status;
}

/* Refuses a folder that has any other results. */
static enum status claim(struct fetch *fetch, const FileList *list, struct error *err)
{
    char *identity = NULL;
    enum status status = list_file_read(fetch->record, &fetch->fetched, &identity, err);
    if (status == STATUS_OK && (!identity || strcmp(identity, list->identity) != 0)) {
        FileList header = FILE_LIST__INIT;
        header.identity = list->identity;
        status = output_check_unused(fetch->tree.root, err);
        if (status == STATUS_OK)
            status = list_file_append(fetch->record, &header, err);
    }
    free(identity);
    return status;
}

enum status client_fetch_results(struct client *client, uint32_t job, const char *folder, bool *has_ended,
                                 struct error *err)
{
    struct fetch fetch = {{.root = folder}, .private_folder = path_join(folder, OUTPUT_PRIVATE)};
    fetch.record = path_join(fetch.private_folder, "fetched");
    FileQuery query = FILE_QUERY__INIT;
    query.source = FILE_SOURCE__RESULTS;
    query.job = job;

    FileList *list;
    int lock = -1;
    enum status status = client_list(client, &query, &list, err);
    if (status == STATUS_OK)
        status = folder_create_private(folder, err);
    if (status == STATUS_OK)
        status = folder_lock(folder, "fetch", &lock, err);
    if (status == STATUS_OK)
        status = claim(&fetch, list, err);
    if (status == STATUS_OK) {
        receiver_sweep(fetch.private_folder);
        status = update(client, &fetch, &query, list, err);
    }
    if (status == STATUS_OK)
        status = folder_sync(folder, err);
    *has_ended = status == STATUS_OK && list->has_ended;

    if (lock >= 0)
        close(lock);
    string_map_free(&fetch.fetched, entry_free);
    tree_free(&fetch.tree);
    free(fetch.record);
    free(fetch.private_folder);
    message_free(list);
    return status;
}
