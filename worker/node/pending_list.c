#include "worker/node/pending_list.h"

#include "base/memory.h"
#include "rpc/files/entry.h"
#include "rpc/files/list_file.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

static FileEntry *add_entry(FileList *list, const char *name)
{
    FileEntry *entry = *APPEND(list->entries, list->n_entries) = message_create(&file_entry__descriptor);
    entry->name = string_copy(name);
    return entry;
}

FileList *pending_list_create(const FileOrigin *origin, struct folder_index *index,
                              struct open_files *open_files)
{
    FileList *list = message_create(&file_list__descriptor);
    FileEntry *top = add_entry(list, ".");
    top->attempt = origin->attempt;
    top->rank = origin->rank;

    open_files_note_changes(open_files, index);
    struct map_item **items = string_map_items(&index->pending);
    for (struct map_item **item = items; *item; item++) {
        struct indexed_file *file = (*item)->value;
        FileEntry *entry = add_entry(list, (*item)->key);
        entry->mode = file->stored.mode;
        entry->is_unfinished =
            S_ISREG(file->local.mode) &&
            open_files_classify(open_files, (*item)->key, file, &file->local, true) == FILE_UNFINISHED;
    }
    free(items);
    return list;
}

void pending_list_read(const char *path, FileOrigin *origin, struct folder_index *index,
                       struct open_files *open_files)
{
    struct string_map entries = {0};
    list_file_read(path, &entries, NULL, &(struct error){0});
    const FileEntry *top = string_map_get(&entries, ".");
    origin->is_unclassified = !top;
    origin->attempt = top ? top->attempt : 0;
    origin->rank = top ? top->rank : 0;

    struct map_item **items = string_map_items(&entries);
    for (struct map_item **item = items; *item; item++) {
        const FileEntry *entry = (*item)->value;
        if (strcmp(entry->name, ".") != 0)
            index_mark_pending(index, entry->name, entry->mode != 0);
        if (entry->is_unfinished)
            open_files_note_cut_off(open_files, entry->name);
    }
    free(items);
    string_map_free(&entries, entry_free);
}
