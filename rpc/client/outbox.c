#include "rpc/client/outbox.h"

#include "base/file.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OUTBOX "outbox"
#define REPORT "report.pb"
#define CLAIMED ".sending" /* ends the name of a part that the node has begun to send */
#define ANY_PART "?(" CLAIMED ")"

/* Their paths, oldest first. `workers` and `ending` are globs. */
static struct strings list_parts(const char *scratch, const char *workers, const char *ending)
{
    struct strings parts = {0};
    char *outbox = path_join(scratch, OUTBOX),
         *glob = string_format("%s-+([0-9])-+([0-9])%s", workers, ending);
    folder_list(outbox, glob, &parts);
    for (size_t i = 0; i < parts.count; i++) {
        char *name = parts.items[i];
        parts.items[i] = path_join(outbox, name);
        free(name);
    }
    free(glob);
    free(outbox);
    return parts;
}

/* Worker and node both take a part by renaming it, so only one of them does. The caller frees the new path,
 * which is NULL if the part is gone. */
static char *take_part(const char *path, const char *ending)
{
    char *taken = string_format("%s%s", path, strstr(basename(path), ending) ? "" : ending);
    if (rename(path, taken) == 0)
        return taken;
    free(taken);
    return NULL;
}

static void remove_part(const char *path)
{
    char *taken = take_part(path, ".removed");
    path_remove(taken ? taken : path);
    free(taken);
}

/* NULL if it cannot be read. */
static CheckpointPart *read_report(const char *folder)
{
    struct text packed = {0};
    char *path = path_join(folder, REPORT);
    CheckpointPart *part = file_read(path, STREAM_CHUNK_BYTES, &packed, &(struct error){0}) == STATUS_OK
                               ? message_unpack(&checkpoint_part__descriptor, message_bytes(&packed))
                               : NULL;
    text_free(&packed);
    free(path);
    return part;
}

bool outbox_has_parts(const char *scratch, uint32_t worker)
{
    struct strings parts =
        scratch ? list_parts(scratch, format_number(worker).string, ANY_PART) : (struct strings){0};
    bool has_any = parts.count > 0;
    strings_free(&parts);
    return has_any;
}

/* Pruning */

static void remove_shared_files(const char *shared, const CheckpointPart *part)
{
    char *draft = output_checkpoint_draft(shared, part->step, part->generation);
    for (size_t i = 0; i < part->n_files; i++) {
        char *path = path_join(draft, part->files[i]->name);
        unlink(path);
        free(path);
    }
    rmdir(draft); /* if the other workers have done the same */
    free(draft);
}

void outbox_prune(const char *scratch, uint32_t worker, size_t keep, const char *shared)
{
    struct strings parts = list_parts(scratch, format_number(worker).string, "");
    for (size_t i = 0; i + keep < parts.count; i++) {
        char *taken = take_part(parts.items[i], ".removed");
        CheckpointPart *part = taken && shared ? read_report(taken) : NULL;
        if (part)
            remove_shared_files(shared, part);
        if (taken)
            path_remove(taken);
        message_free(part);
        free(taken);
    }
    strings_free(&parts);
}

/* Adding */

static enum status add_file(const char *folder, const char *name, struct mapping contents, struct error *err)
{
    char *path = path_join(folder, name);
    enum status status = file_create(path, contents.bytes, contents.size, false, err);
    free(path);
    return status;
}

enum status outbox_add(const char *scratch, uint32_t worker, const CheckpointPart *part,
                       const struct mapping *contents, struct error *err)
{
    char *path =
        string_format("%s/" OUTBOX "/%u-%" PRIu64 "-%" PRId64, scratch, worker, part->generation, part->step);
    char *draft = string_format("%s" OUTPUT_PARTIAL, path);
    struct text report = {0};
    message_pack(part, &report);

    enum status status = folder_create(draft, err);
    for (size_t i = 0; status == STATUS_OK && contents && i < part->n_files; i++)
        status = add_file(draft, part->files[i]->name, contents[i], err);
    if (status == STATUS_OK)
        status = add_file(draft, REPORT, (struct mapping){(const void *)report.data, report.length}, err);
    if (status == STATUS_OK && rename(draft, path) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    path_remove(draft);
    text_free(&report);
    free(draft);
    free(path);
    return status;
}

/* Returning */

struct sending {
    struct exchange exchange;
    const char *folder;
    CheckpointPart *part;
    size_t file; /* that is under way; past the last if the part has no contents */
    uint64_t offset;
};

static enum status send_chunk(struct sending *sending)
{
    const StoredFile *file = sending->part->files[sending->file];
    char *path = path_join(sending->folder, file->name);
    char *draft = output_checkpoint_draft(OUTPUT_CHECKPOINTS, sending->part->step, sending->part->generation);
    size_t wanted = size_min(STREAM_CHUNK_BYTES, file->bytes - sending->offset);

    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = path_join(draft, file->name);
    chunk.offset = sending->offset;
    chunk.last = sending->offset + wanted == file->bytes;
    chunk.data.data = memory_new(wanted, 1);
    chunk.data.len = file_read_at(path, sending->offset, chunk.data.data, wanted);
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_FILE;
    report.file = &chunk;

    enum status status = chunk.data.len == wanted ? STATUS_OK
                                                  : error_set(&sending->exchange.failure, STATUS_FAILED,
                                                              "%s cannot be read", path);
    if (status == STATUS_OK)
        stream_send(sending->exchange.stream, &report);
    sending->file += chunk.last;
    sending->offset = chunk.last ? 0 : sending->offset + wanted;
    free(chunk.data.data);
    free(chunk.name);
    free(draft);
    free(path);
    return status;
}

static void send_more(void *context)
{
    struct sending *sending = context;
    struct stream *stream = sending->exchange.stream;
    while (sending->file < sending->part->n_files) {
        if (stream_backlog(stream) >= SENDER_IN_FLIGHT)
            return;
        if (send_chunk(sending) != STATUS_OK) {
            exchange_fail(&sending->exchange, STATUS_FAILED);
            return;
        }
    }

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_CHECKPOINT;
    report.checkpoint = sending->part;
    stream_send(stream, &report);
    stream_finish(stream, STATUS_OK, "");
}

static void send_hello(struct stream *stream, uint32_t job, uint32_t worker)
{
    ActorId id = ACTOR_ID__INIT;
    id.job = job;
    id.worker = worker;
    ActorHello hello = ACTOR_HELLO__INIT;
    hello.actor = &id;
    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_HELLO;
    report.hello = &hello;
    stream_send(stream, &report);
}

static enum status return_part(struct client *client, uint32_t job, const char *folder, struct error *err)
{
    CheckpointPart *part = read_report(folder);
    if (!part)
        return error_set(err, STATUS_FAILED, "%s is damaged", folder);

    bool has_contents = folder_count(folder, "*") > 1;
    struct sending sending = {
        {.drained = send_more, .context = &sending}, folder, part, .file = has_contents ? 0 : part->n_files};
    exchange_start(&sending.exchange, client, "ReturnCheckpoint", NULL);
    send_hello(sending.exchange.stream, job, (uint32_t)strtoul(basename(folder), NULL, 10));
    enum status status = exchange_wait(&sending.exchange, LOOP_FOR_EVER, err);
    message_free(part);
    return status;
}

bool outbox_return(const char *scratch, struct client *client, uint32_t job)
{
    struct strings parts = list_parts(scratch, "+([0-9])", ANY_PART);
    bool is_away = false, has_removed = false;
    for (size_t i = 0; !is_away && i < parts.count; i++) {
        struct error err;
        char *claimed = take_part(parts.items[i], CLAIMED);
        enum status status = claimed ? return_part(client, job, claimed, &err) : STATUS_OK;
        is_away = status == STATUS_BROKEN || status == STATUS_INTERRUPTED;
        if (status != STATUS_OK && !is_away)
            fprintf(stderr, "job %u: a part of a checkpoint is dropped: %s\n", job, err.message);
        if (claimed && !is_away)
            remove_part(claimed);
        has_removed |= !is_away;
        free(claimed);
    }
    strings_free(&parts);
    return has_removed;
}
