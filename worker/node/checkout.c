#include "worker/node/checkout.h"

#include "base/file.h"
#include "rpc/client/download.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct checkout {
    struct client *client;
    const struct work_folder *work;
    const FileOrigin *origin;
    const struct folder_index *index;
    FileQuery query;
    FileList *list;
    struct tree tree;
    FileEntry **missing;
    size_t missing_count;
};

/* Whether our copy is the listed one. Two nodes' files may have the same size and time, so a file that was
 * written here counts only if the list names this node. */
static bool is_up_to_date(const struct checkout *checkout, const FileEntry *entry)
{
    const struct indexed_file *file = string_map_get(&checkout->index->files, entry->name);
    if (!file || !file_versions_are_equal(&file->local, &file->stored))
        return false;
    if (entry->kind == FILE_KIND__FOLDER)
        return S_ISDIR(file->local.mode);
    return entry->kind == FILE_KIND__REGULAR && S_ISREG(file->local.mode) &&
           file->local.bytes == (int64_t)entry->bytes && file->local.modified == entry->modified &&
           (file->local.mode & ACCESSPERMS) == entry->mode &&
           (!file->was_written || strcmp(entry->node, checkout->origin->node) == 0);
}

/* Keeps the name and its parent folders, which an upload need not list. */
static void mark_kept(struct string_map *kept, const char *name)
{
    char *path = string_copy(name);
    for (char *end = path + strlen(path); end && !string_map_get(kept, path);) {
        string_map_put(kept, path)->value = kept;
        if ((end = strrchr(path, '/')))
            *end = '\0';
    }
    free(path);
}

static void remove_stale_files(struct checkout *checkout)
{
    struct string_map kept = {0};
    for (size_t i = 0; i < checkout->list->n_entries; i++) {
        FileEntry *entry = checkout->list->entries[i];
        if (is_up_to_date(checkout, entry))
            mark_kept(&kept, entry->name);
        else
            *APPEND(checkout->missing, checkout->missing_count) = entry;
    }

    struct map_item **items = string_map_items(&checkout->index->files);
    for (struct map_item **item = items; *item; item++)
        if (!string_map_get(&kept, (*item)->key))
            tree_remove(&checkout->tree, (*item)->key);
    free(items);
    string_map_free(&kept, NULL);
}

static enum status fill_cache(struct checkout *checkout, struct error *err)
{
    struct file_access access = file_access_suspend();
    enum status status = client_download_uploads(checkout->client, checkout->origin->job, checkout->missing,
                                                 checkout->missing_count, checkout->work->cache, err);
    file_access_resume(access);
    return status;
}

/* A job gets a copy, since it may change what it is given. */
static enum status copy_upload(struct checkout *checkout, const FileEntry *entry, struct error *err)
{
    int blob;
    struct file_access access = file_access_suspend();
    enum status status = blob_open(checkout->work->cache, entry->sha256, &blob, err);
    file_access_resume(access);
    if (status == STATUS_OK) {
        status = entry_place_copy(&checkout->tree, entry, blob, err);
        close(blob);
    }
    return status;
}

static enum status add_missing(struct checkout *checkout, struct error *err)
{
    char *scratch = work_folder_scratch(checkout->work, checkout->origin->job);
    struct download written = {checkout->query, .receiver.parent = scratch, .place = download_place_in_tree,
                               .context = &checkout->tree};
    enum status status = fill_cache(checkout, err);
    for (size_t i = 0; status == STATUS_OK && i < checkout->missing_count; i++) {
        const FileEntry *entry = checkout->missing[i];
        if (entry->kind != FILE_KIND__REGULAR)
            status = entry_place(&checkout->tree, entry, NULL, err);
        else if (blob_is_name(entry->sha256))
            status = copy_upload(checkout, entry, err);
        else
            strings_add(&written.names, string_copy(entry->name));
    }
    if (status == STATUS_OK)
        status = client_download_files(checkout->client, &written, err);
    strings_free(&written.names);
    free(scratch);
    return status;
}

enum status checkout(struct client *client, const struct work_folder *work, const FileOrigin *origin,
                     const struct folder_index *index, struct error *err)
{
    struct checkout checkout = {client, work, origin, index, FILE_QUERY__INIT, .tree.root = index->root};
    checkout.query.source = FILE_SOURCE__WORKING_DIR;
    checkout.query.job = origin->job;

    FileList *list;
    enum status status = client_list(client, &checkout.query, &list, err);
    checkout.list = list;
    if (status == STATUS_OK) {
        remove_stale_files(&checkout);
        status = add_missing(&checkout, err);
    }
    for (size_t i = 0; status == STATUS_OK && i < checkout.list->n_entries; i++)
        entry_finish_folder(&checkout.tree, checkout.list->entries[i]);

    tree_free(&checkout.tree);
    free(checkout.missing);
    message_free(checkout.list);
    return status;
}
