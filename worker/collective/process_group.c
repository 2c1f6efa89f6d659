#include "worker/collective/process_group.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

static void resize(struct text *bytes, size_t size)
{
    text_truncate(bytes, 0);
    text_extend(bytes, size);
}

enum status process_group_broadcast(const struct process_group *group, size_t root, struct text *bytes,
                                    const char *purpose, struct error *err)
{
    uint64_t size = bytes->length;
    struct operation broadcast = {OPERATION_BROADCAST,  ITEM_BYTE,         &size,
                                  .count = sizeof size, .root = (int)root, .is_on_host = true,
                                  .purpose = purpose};
    enum status status = collective_run(group->collective, &broadcast, err);
    if (status != STATUS_OK)
        return status;

    if (group->rank != root)
        resize(bytes, size);
    broadcast.buffer = bytes->data;
    broadcast.count = size;
    return size > 0 ? collective_run(group->collective, &broadcast, err) : STATUS_OK;
}

static enum status gather_parts(const struct process_group *group, void *parts, size_t bytes_each,
                                const char *purpose, struct error *err)
{
    struct operation gather = {OPERATION_ALL_GATHER, ITEM_BYTE,          parts,
                               .count = bytes_each,  .is_on_host = true, .purpose = purpose};
    return collective_run(group->collective, &gather, err);
}

enum status process_group_all_gather(const struct process_group *group, struct text *all, const char *purpose,
                                     struct error *err)
{
    const struct text *ours = &all[group->rank];
    uint64_t *sizes = memory_new(group->world_size, sizeof *sizes);
    sizes[group->rank] = ours->length;
    enum status status = gather_parts(group, sizes, sizeof *sizes, purpose, err);

    size_t most = ours->length;
    for (size_t rank = 0; status == STATUS_OK && rank < group->world_size; rank++)
        most = size_max(most, sizes[rank]);
    char *padded = memory_new(group->world_size, most);
    memcpy(padded + group->rank * most, text_string(ours), ours->length);
    if (status == STATUS_OK && most > 0)
        status = gather_parts(group, padded, most, purpose, err);

    for (size_t rank = 0; status == STATUS_OK && rank < group->world_size; rank++)
        if (rank != group->rank)
            text_append(&all[rank], padded + rank * most, sizes[rank]);
    free(padded);
    free(sizes);
    return status;
}

enum status process_group_send_buffer(const struct process_group *group, size_t to, const void *buffer,
                                      size_t bytes, struct error *err)
{
    struct operation send = {OPERATION_EXCHANGE, .send = {(int)to, (void *)buffer, bytes},
                             .receive = {.peer = NOBODY}, .is_on_host = true};
    return bytes > 0 ? collective_run(group->collective, &send, err) : STATUS_OK;
}

enum status process_group_receive_buffer(const struct process_group *group, size_t from, void *buffer,
                                         size_t bytes, struct error *err)
{
    struct operation receive = {OPERATION_EXCHANGE, .send = {.peer = NOBODY},
                                .receive = {(int)from, buffer, bytes}, .is_on_host = true};
    return bytes > 0 ? collective_run(group->collective, &receive, err) : STATUS_OK;
}

enum status process_group_send(const struct process_group *group, size_t to, const struct text *bytes,
                               struct error *err)
{
    uint64_t size = bytes->length;
    enum status status = process_group_send_buffer(group, to, &size, sizeof size, err);
    return status == STATUS_OK ? process_group_send_buffer(group, to, bytes->data, size, err) : status;
}

enum status process_group_receive(const struct process_group *group, size_t from, struct text *bytes,
                                  struct error *err)
{
    uint64_t size = 0;
    enum status status = process_group_receive_buffer(group, from, &size, sizeof size, err);
    if (status != STATUS_OK)
        return status;

    resize(bytes, size);
    return process_group_receive_buffer(group, from, bytes->data, size, err);
}
