#include "rpc/files/list_file.h"

#include "base/file.h"
#include "rpc/proto/message.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LIST_FILE_VERSION = 1 };

void entries_put(struct string_map *entries, FileEntry *entry)
{
    struct map_item *item = string_map_put(entries, entry->name);
    message_free(item->value);
    item->value = entry;
}

/* NULL unless a whole one lies at *offset. */
static FileList *read_record(struct mapping file, size_t *offset)
{
    uint32_t length;
    if (file.size - *offset < sizeof length)
        return NULL;
    memcpy(&length, file.bytes + *offset, sizeof length);
    ProtobufCBinaryData bytes = {le32toh(length), (uint8_t *)file.bytes + *offset + sizeof length};
    if (bytes.len == 0 || bytes.len > file.size - *offset - sizeof length)
        return NULL;

    FileList *list = message_unpack(&file_list__descriptor, bytes);
    *offset += list ? sizeof length + bytes.len : 0;
    return list;
}

enum status list_file_read(const char *path, struct string_map *entries, char **identity, struct error *err)
{
    struct mapping file = {0};
    enum status status = file_size(path) > 0 ? file_map(path, &file, err) : STATUS_OK;
    size_t offset = 0;
    for (FileList *list; status == STATUS_OK && (list = read_record(file, &offset)); message_free(list)) {
        if (list->version > LIST_FILE_VERSION)
            status = error_set(err, STATUS_INVALID, "%s has the version %u, and this troupe reads up to %d",
                               path, list->version, LIST_FILE_VERSION);
        if (identity && *list->identity) {
            free(*identity);
            *identity = string_copy(list->identity);
        }
        for (size_t i = 0; i < list->n_entries; i++)
            entries_put(entries, list->entries[i]);
        list->n_entries = 0;
    }

    if (status == STATUS_OK && offset < file.size && truncate(path, (off_t)offset) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    file_unmap(&file);
    return status;
}

enum status list_file_append(const char *path, FileList *list, struct error *err)
{
    struct text record = {0};
    list->version = LIST_FILE_VERSION;
    uint32_t length = htole32((uint32_t)protobuf_c_message_get_packed_size(&list->base));
    text_append(&record, &length, sizeof length);
    message_pack(list, &record);

    enum status status = file_append(path, record.data, record.length, &(size_t){0}, err);
    text_free(&record);
    return status;
}
