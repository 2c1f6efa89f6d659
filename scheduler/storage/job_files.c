#include "scheduler/storage/job_files.h"

#include "base/file.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORDS OUTPUT_PRIVATE "/written"

/* One change to the files. */
struct change {
    struct job_files *files;
    char *root;
    struct tree tree;
    FileList *records;
    struct string_map folders; /* to sync */
    enum status status;
    struct error *err;
};

static enum status load(struct job_files *files, struct error *err)
{
    if (files->is_loaded)
        return STATUS_OK;

    char *path = path_join(files->results, RECORDS);
    enum status status = list_file_read(path, &files->records, NULL, err);
    files->is_loaded = status == STATUS_OK;
    free(path);
    return status;
}

static struct change change_begin(struct job_files *files, struct error *err)
{
    char *root = path_join(files->results, OUTPUT_FILES);
    return (struct change){
        files, root, {.root = root}, message_create(&file_list__descriptor), .status = load(files, err), err};
}

/* Notes every folder above the name, since any of them may be new. */
static void sync_later(struct change *change, const char *root, const char *name)
{
    char *path = path_join(root, name);
    for (char *slash; (slash = strrchr(path, '/')) && slash >= path + strlen(change->files->results);) {
        *slash = '\0';
        struct map_item *folder = string_map_put(&change->folders, path);
        if (folder->value)
            break;
        folder->value = change;
    }
    free(path);
}

static FileEntry *add_record(struct change *change, const char *name, FileKind kind)
{
    FileEntry *record = message_create(&file_entry__descriptor);
    record->name = string_copy(name);
    record->kind = kind;
    return *APPEND(change->records->entries, change->records->n_entries) = record;
}

/* What was done before a failure is recorded too. */
static enum status change_end(struct change *change)
{
    struct job_files *files = change->files;
    struct error later, *err = change->status == STATUS_OK ? change->err : &later;
    struct strings paths = {0};
    enum status status = STATUS_OK;
    if (change->records->n_entries > 0) {
        strings_add(&paths, path_join(files->results, RECORDS));
        sync_later(change, files->results, RECORDS);
        status = list_file_append(paths.items[0], change->records, err);
    }
    for (size_t i = 0; i < change->records->n_entries; i++)
        entries_put(&files->records, change->records->entries[i]);
    change->records->n_entries = 0;

    struct map_item **folders = string_map_items(&change->folders);
    for (struct map_item **folder = folders; *folder; folder++)
        if (access((*folder)->key, F_OK) == 0)
            strings_add(&paths, string_copy((*folder)->key));
    if (status == STATUS_OK)
        status = paths_sync(&paths, err);

    free(folders);
    strings_free(&paths);
    string_map_free(&change->folders, NULL);
    message_free(change->records);
    tree_free(&change->tree);
    free(change->root);
    return change->status == STATUS_OK ? status : change->status;
}

/* A node's name may be any line of text. Each attempt has its own folder, so none overwrites another's. */
static char *node_folder(const struct job_files *files, const char *node, uint32_t attempt)
{
    char *name = attempt ? string_format("%s.%u", node, attempt) : string_copy(node);
    for (char *c = name; *c; c++)
        *c = *c == '/' ? '_' : *c;
    char *folder =
        string_format("%s/" OUTPUT_NODE_FILES "/%s%s", files->results, *name == '.' ? "_" : "", name);
    free(name);
    return folder;
}

static void set_aside(struct change *change, const char *node, uint32_t attempt, const FileEntry *entry,
                      const char *path)
{
    char *root = node_folder(change->files, node, attempt);
    struct tree tree = {.root = root};
    change->status = path ? tree_move_in(&tree, entry->name, path, change->err)
                          : entry_place(&tree, entry, NULL, change->err);
    sync_later(change, root, entry->name);
    tree_free(&tree);
    free(root);
}

static bool is_there_already(struct change *change, const struct staged_file *file)
{
    struct stat info;
    char *path = tree_find(&change->tree, file->entry->name);
    FileEntry *there = path && lstat(path, &info) == 0 ? entry_describe("", path, &info) : NULL;
    bool is_same = there && there->kind == file->entry->kind &&
                   (file->path ? files_are_equal(path, file->path) : entry_matches(there, file->entry));
    message_free(there);
    free(path);
    return is_same;
}

/* The record of a copy that another node wrote in the same attempt, or NULL. */
static const FileEntry *find_conflicting(const struct change *change, const FileOrigin *origin,
                                         const char *name)
{
    const FileEntry *record = string_map_get(&change->files->records, name);
    bool is_file = record && (record->kind == FILE_KIND__REGULAR || record->kind == FILE_KIND__LINK);
    return is_file && *record->node && record->attempt == origin->attempt &&
                   strcmp(record->node, origin->node) != 0
               ? record
               : NULL;
}

/* Keeps both copies if they differ. Returns whether the new one gets the name. */
static bool resolve_conflict(struct change *change, const FileOrigin *origin, const FileEntry *other,
                             const struct staged_file *file)
{
    bool wins = origin->rank <= other->rank;
    char *path = tree_find(&change->tree, other->name);
    if (path && path_exists(path) && !is_there_already(change, file)) {
        set_aside(change, wins ? other->node : origin->node, origin->attempt, file->entry,
                  wins ? path : file->path);
        if (!change->files->first_conflict)
            change->files->first_conflict = string_copy(other->name);
    }
    free(path);
    return wins && change->status == STATUS_OK;
}

/* A folder stays for as long as it holds other nodes' files. */
static void remove_one(struct tree *tree, const char *name)
{
    char *path = tree_find(tree, name);
    if (path)
        remove(path);
    free(path);
}

/* `own` is the origin's folder in files-by-node, unless it has none. */
static void commit_one(struct change *change, const FileOrigin *origin, struct tree *own,
                       const struct staged_file *file)
{
    const FileEntry *entry = file->entry, *other = find_conflicting(change, origin, entry->name);
    bool is_removal = entry->kind == FILE_KIND__REMOVED;
    if (own && entry->kind != FILE_KIND__FOLDER)
        remove_one(own, entry->name);
    if (other && (is_removal || !resolve_conflict(change, origin, other, file)))
        return;

    if (is_removal)
        remove_one(&change->tree, entry->name);
    else
        change->status = entry_place(&change->tree, entry, file->path, change->err);
    sync_later(change, change->root, entry->name);

    const FileEntry *earlier = string_map_get(&change->files->records, entry->name);
    bool needs_record = entry->kind != FILE_KIND__FOLDER || (earlier && earlier->kind != FILE_KIND__FOLDER);
    if (change->status == STATUS_OK && needs_record) {
        FileEntry *record = add_record(change, entry->name, entry->kind);
        record->node = string_copy(origin->node);
        record->rank = origin->rank;
        record->attempt = origin->attempt;
    }
}

/* A small file such as `latest` may name a large one, so even after a crash the large one must be there. */
static bool is_placed_first(const FileEntry *entry)
{
    return entry->kind == FILE_KIND__FOLDER || entry->bytes > SMALL_FILE_BYTES;
}

enum status job_files_commit(struct job_files *files, const FileOrigin *origin, bool is_current,
                             const struct file_receiver *receiver, struct error *err)
{
    struct change change = change_begin(files, err);
    if (change.status == STATUS_OK)
        change.status = receiver_sync(receiver, err);

    char *own_root = node_folder(files, origin->node, origin->attempt);
    struct tree own = {.root = own_root};
    bool has_own = path_exists(own_root);
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; change.status == STATUS_OK && i < receiver->count; i++) {
            const struct staged_file *file = &receiver->files[i];
            bool has_contents =
                file->entry->kind == FILE_KIND__REGULAR || file->entry->kind == FILE_KIND__LINK;
            if (is_placed_first(file->entry) != (pass == 0))
                continue;
            if (is_current && !file->entry->is_unfinished)
                commit_one(&change, origin, has_own ? &own : NULL, file);
            else if (has_contents && !is_there_already(&change, file))
                set_aside(&change, origin->node, origin->attempt, file->entry, file->path);
        }
    }
    for (size_t i = 0; is_current && i < receiver->count; i++)
        entry_finish_folder(&change.tree, receiver->files[i].entry);
    tree_free(&own);
    free(own_root);
    return change_end(&change);
}

bool job_files_have_later(struct job_files *files, uint32_t attempt)
{
    bool is_any = load(files, &(struct error){0}) != STATUS_OK;
    struct map_item **items = string_map_items(&files->records);
    for (struct map_item **item = items; *item; item++)
        is_any |= ((const FileEntry *)(*item)->value)->attempt > attempt;
    free(items);
    return is_any;
}

struct listing {
    const struct job_files *files;
    const char *root;
    struct string_map *out;
};

static bool list_written(void *context, const char *name, const struct stat *info)
{
    const struct listing *listing = context;
    const FileEntry *record = string_map_get(&listing->files->records, name);
    if (!mode_travels(info->st_mode) || (record && record->is_unfinished))
        return false;

    char *path = path_join(listing->root, name);
    FileEntry *entry = entry_describe(name, path, info);
    if (record)
        entry->node = string_copy(record->node);
    entries_put(listing->out, entry);
    free(path);
    return true;
}

enum status job_files_list(struct job_files *files, FileEntry *const *uploads, size_t upload_count,
                           struct string_map *out, struct error *err)
{
    enum status status = load(files, err);
    for (size_t i = 0; status == STATUS_OK && i < upload_count; i++) {
        const FileEntry *record = string_map_get(&files->records, uploads[i]->name);
        if (!record || record->kind != FILE_KIND__REMOVED)
            entries_put(out, message_copy(uploads[i]));
    }

    char *root = path_join(files->results, OUTPUT_FILES);
    if (status == STATUS_OK)
        status = tree_walk(root, "", list_written, &(struct listing){files, root, out}, err);
    free(root);
    return status;
}

/* One of the files in files-by-node/. */
struct node_copy {
    int64_t modified;
    char *name; /* NODE/NAME */
};

struct node_copies {
    struct node_copy *files;
    size_t count;
    struct strings folders;
};

static bool collect_copy(void *context, const char *name, const struct stat *info)
{
    struct node_copies *copies = context;
    if (S_ISDIR(info->st_mode))
        strings_add(&copies->folders, string_copy(name));
    else if (strchr(name, '/'))
        *APPEND(copies->files, copies->count) =
            (struct node_copy){timespec_nanoseconds(info->st_mtim), string_copy(name)};
    return true;
}

static int newest_first(const void *a, const void *b)
{
    int64_t left = ((const struct node_copy *)a)->modified, right = ((const struct node_copy *)b)->modified;
    return (left < right) - (left > right);
}

static bool is_free(struct change *change, const char *name)
{
    char *path = string_copy(name), *whole = path_join(change->root, name);
    bool is_unused = !path_exists(whole);
    for (char *slash;
         is_unused && (slash = strrchr(path, '/'));) { /* a file may have a parent folder's name */
        struct stat info;
        *slash = '\0';
        free(whole);
        whole = path_join(change->root, path);
        is_unused = lstat(whole, &info) != 0 || S_ISDIR(info.st_mode);
    }
    free(whole);
    free(path);
    return is_unused;
}

static void take_name_if_free(struct change *change, const char *root, const struct node_copy *copy)
{
    const char *name = strchr(copy->name, '/') + 1;
    char *path = path_join(root, copy->name);
    if (change->status == STATUS_OK && is_free(change, name)) {
        add_record(change, name, FILE_KIND__REGULAR)->is_unfinished = true;
        change->status = tree_move_in(&change->tree, name, path, change->err);
        sync_later(change, change->root, name);
    }
    free(path);
}

static enum status name_unfinished(struct job_files *files, struct error *err)
{
    char *root = path_join(files->results, OUTPUT_NODE_FILES);
    struct node_copies copies = {0};
    struct change change = change_begin(files, err);
    if (change.status == STATUS_OK)
        change.status = tree_walk(root, "", collect_copy, &copies, err);
    if (copies.count > 0)
        qsort(copies.files, copies.count, sizeof *copies.files, newest_first);
    for (size_t i = 0; i < copies.count; i++) {
        take_name_if_free(&change, root, &copies.files[i]);
        free(copies.files[i].name);
    }

    for (size_t i = copies.folders.count; i-- > 0;) { /* deepest first; only empty ones go */
        char *path = path_join(root, copies.folders.items[i]);
        rmdir(path);
        free(path);
    }
    rmdir(root);
    strings_free(&copies.folders);
    free(copies.files);
    free(root);
    return change_end(&change);
}

/* The record of each upload that the job has changed or removed gets its digest. */
static enum status note_changed_uploads(struct job_files *files, FileEntry *const *uploads,
                                        size_t upload_count, struct error *err)
{
    struct change change = change_begin(files, err);
    for (size_t i = 0; i < upload_count; i++) {
        const FileEntry *record = string_map_get(&files->records, uploads[i]->name);
        if (record && !*record->sha256 && *uploads[i]->sha256) {
            FileEntry *copy = *APPEND(change.records->entries, change.records->n_entries) =
                message_copy(record);
            copy->sha256 = string_copy(uploads[i]->sha256);
        }
    }
    return change_end(&change);
}

enum status job_files_finish(struct job_files *files, FileEntry *const *uploads, size_t upload_count,
                             struct error *err)
{
    enum status status = name_unfinished(files, err);
    return status == STATUS_OK ? note_changed_uploads(files, uploads, upload_count, err) : status;
}

static bool is_not_inherited(void *files, const char *name, const struct stat *info)
{
    (void)info;
    const FileEntry *record = string_map_get(&((struct job_files *)files)->records, name);
    return record && record->is_unfinished;
}

/* No file in files/ is ever changed in place, so the two jobs can share them. */
enum status job_files_inherit(struct job_files *files, const char *results, FileEntry *const *uploads,
                              size_t upload_count, struct error *err)
{
    struct job_files earlier = {.results = results};
    struct change change = change_begin(files, err);
    char *root = path_join(results, OUTPUT_FILES);
    if (change.status == STATUS_OK)
        change.status = load(&earlier, err);
    for (size_t i = 0; i < upload_count; i++) {
        FileEntry *record = string_map_get(&earlier.records, uploads[i]->name);
        if (record && *record->sha256 && strcmp(record->sha256, uploads[i]->sha256) != 0)
            record->is_unfinished = true; /* the user has edited it since, so the upload wins */
    }
    if (change.status == STATUS_OK)
        change.status = tree_link(root, change.root, is_not_inherited, &earlier, err);

    struct map_item **items = string_map_items(&earlier.records);
    for (struct map_item **item = items; *item; item++) {
        const FileEntry *record = (*item)->value;
        sync_later(&change, change.root, record->name);
        if (!record->is_unfinished && (record->kind == FILE_KIND__REMOVED || *record->sha256))
            add_record(&change, record->name, record->kind); /* with no node, so it conflicts with none */
    }
    free(items);
    free(root);
    job_files_free(&earlier);
    return change_end(&change);
}

void job_files_free(struct job_files *files)
{
    string_map_free(&files->records, entry_free);
    free(files->first_conflict);
    files->first_conflict = NULL;
}
