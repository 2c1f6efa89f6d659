#include "rpc/client/download.h"

#include "base/numbers.h"
#include "base/string_map.h"
#include "rpc/files/blobs.h"
#include "rpc/files/entry.h"
#include "rpc/proto/message.h"

static enum status take_list(void *context, const void *message, struct error *err)
{
    (void)err;
    FileList **whole = context;
    const FileList *part = message;
    if (!*whole) /* the first has no entries */
        *whole = message_copy(part);
    else
        for (size_t i = 0; i < part->n_entries; i++)
            *APPEND((*whole)->entries, (*whole)->n_entries) = message_copy(part->entries[i]);
    return STATUS_OK;
}

enum status client_list(struct client *client, const FileQuery *query, FileList **out, struct error *err)
{
    *out = NULL;
    struct exchange exchange = {.take = take_list, .context = out};
    exchange_start(&exchange, client, "List", query);
    enum status status = exchange_wait(&exchange, LOOP_FOR_EVER, err);
    return status == STATUS_OK && !*out ? error_set(err, STATUS_FAILED, "the scheduler gave no answer")
                                        : status;
}

static enum status place_staged(struct download *download, struct error *err)
{
    enum status status = download->place(download->context, &download->receiver, err);
    receiver_clear(&download->receiver);
    return status;
}

static enum status take_batch(void *context, const void *batch, struct error *err)
{
    struct download *download = context;
    enum status status = receiver_take(&download->receiver, batch, err);
    return status == STATUS_OK && receiver_is_full(&download->receiver) ? place_staged(download, err)
                                                                        : status;
}

static enum status ask_for_files(struct client *client, struct download *download, struct error *err)
{
    struct exchange exchange = {.take = take_batch, .context = download};
    exchange_start(&exchange, client, "Fetch", NULL);
    FileQuery query = download->query;
    for (size_t first = 0; first < download->names.count; first += query.n_names) {
        query.names = download->names.items + first;
        query.n_names = size_min(CLIENT_NAMES_AT_ONCE, download->names.count - first);
        stream_send(exchange.stream, &query);
    }
    stream_finish(exchange.stream, STATUS_OK, "");
    return exchange_wait(&exchange, LOOP_FOR_EVER, err);
}

enum status client_download_files(struct client *client, struct download *download, struct error *err)
{
    enum status status = download->names.count > 0 ? ask_for_files(client, download, err) : STATUS_OK;
    if (download->receiver.count > 0) {
        enum status placed = place_staged(download, status == STATUS_OK ? err : &(struct error){0});
        status = status == STATUS_OK ? placed : status;
    }
    receiver_free(&download->receiver);
    strings_free(&download->names);
    return status;
}

enum status download_place_in_tree(void *tree, const struct file_receiver *receiver, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < receiver->count; i++)
        status = entry_place(tree, receiver->files[i].entry, receiver->files[i].path, err);
    return status;
}

enum status client_download_folder(struct client *client, const FileQuery *query, const char *destination,
                                   struct error *err)
{
    FileList *list;
    struct tree tree = {.root = destination};
    struct download download = {*query, .receiver.parent = destination, .place = download_place_in_tree,
                                .context = &tree};
    enum status status = client_list(client, query, &list, err);
    for (size_t i = 0; status == STATUS_OK && i < list->n_entries; i++)
        if (list->entries[i]->kind == FILE_KIND__REGULAR)
            strings_add(&download.names, string_copy(list->entries[i]->name));
    if (status == STATUS_OK)
        status = client_download_files(client, &download, err);
    tree_free(&tree);
    message_free(list);
    return status;
}

static enum status store_blobs(void *context, const struct file_receiver *receiver, struct error *err)
{
    (void)context;
    enum status status = receiver_sync(receiver, err);
    for (size_t i = 0; status == STATUS_OK && i < receiver->count; i++)
        status = blob_store(receiver->parent, receiver->files[i].entry->sha256, receiver->files[i].path, err);
    return status;
}

enum status client_download_uploads(struct client *client, uint32_t job, FileEntry *const *entries,
                                    size_t count, const char *blobs, struct error *err)
{
    struct download download = {FILE_QUERY__INIT, .receiver.parent = blobs, .place = store_blobs};
    download.query.job = job;
    struct string_map asked = {0};
    for (size_t i = 0; i < count; i++) {
        const char *name = entries[i]->sha256;
        if (blob_is_name(name) && !string_map_get(&asked, name) && !blob_touch(blobs, name)) {
            string_map_put(&asked, name)->value = client;
            strings_add(&download.names, string_copy(name));
        }
    }
    string_map_free(&asked, NULL);
    return client_download_files(client, &download, err);
}
