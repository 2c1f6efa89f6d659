#include "worker/checkpoint/writer.h"

#include "base/fault.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/client/outbox.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/checkpoint.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_KEPT_BYTES = 64 << 20, PIECE_BYTES = 8 << 20 };

bool members_share_folder(const Members *members)
{
    return *members->folder && output_has_claim(members->folder, members->claim);
}

/* One worker's files of a checkpoint. Those from `first_mapped` on are mappings, and the others are memory.
 */
struct files {
    CheckpointPart *part;     /* which lists them */
    struct mapping *contents; /* by file */
    size_t count, first_mapped;
};

/* Pieces are read in order. A mapped file gives back the pages of the one before, so it takes no memory. */
static ProtobufCBinaryData read_piece(const struct files *files, size_t index, size_t at)
{
    struct mapping file = files->contents[index];
    if (index >= files->first_mapped)
        file_forget_pages(file);
    return (ProtobufCBinaryData){size_min(PIECE_BYTES, file.size - at), (uint8_t *)file.bytes + at};
}

/* Takes `name`. */
static void add_file(struct files *files, char *name, struct mapping contents)
{
    *APPEND(files->contents, files->count) = contents;
    StoredFile *entry = *MESSAGE_APPEND(files->part, files) = message_create(&stored_file__descriptor);
    entry->name = name;
    entry->bytes = contents.size;
    entry->checksum = checkpoint_checksum(contents, files->count > files->first_mapped);
}

/* Each piece reaches the disk while the next is written, so no one call, not even the fsync, is long enough
 * to look like a stall. */
static enum status write_durably(struct writer *writer, const char *path, const struct files *files,
                                 size_t index, struct error *err)
{
    size_t size = files->contents[index].size;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    enum status status = fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "create %s", path);
    for (size_t at = 0; status == STATUS_OK && at < size; at += PIECE_BYTES) {
        ProtobufCBinaryData piece = read_piece(files, index, at);
        status = file_write(fd, path, piece.data, piece.len, err);
        if (status == STATUS_OK && at + piece.len < size &&
            sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) != 0 &&
            errno != ENOSYS)
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
        writer->written += piece.len;
    }
    if (status == STATUS_OK && fsync(fd) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

/* If only this node cannot write there, the scheduler still can. */
static bool write_to_shared_folder(struct writer *writer, const CheckpointPart *part,
                                   const struct files *files)
{
    struct error err;
    char *draft = output_checkpoint_draft(writer->members->folder, part->step, part->generation);
    enum status status = folder_create_private(draft, &err);
    for (size_t i = 0; status == STATUS_OK && i < part->n_files; i++) {
        char *path = path_join(draft, part->files[i]->name);
        status = write_durably(writer, path, files, i, &err);
        if (status != STATUS_OK)
            unlink(path);
        free(path);
        FAULT_POINT("checkpoint-shard");
    }
    free(draft);

    if (status != STATUS_OK)
        fprintf(stderr, "troupe: %s; the checkpoint goes by way of the scheduler\n", err.message);
    return status == STATUS_OK;
}

/* This and the next return false if the scheduler is away, or goes away meanwhile. */
static bool send_file(struct writer *writer, const char *path, const struct files *files, size_t index)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)path;
    bool is_sent = true;
    for (; is_sent && !chunk.last; chunk.offset += chunk.data.len) {
        chunk.data = read_piece(files, index, chunk.offset);
        chunk.last = chunk.offset + chunk.data.len == files->contents[index].size;
        is_sent = actor_offer_file(writer->actor, &chunk);
    }
    return is_sent;
}

static bool send_to_scheduler(struct writer *writer, const CheckpointPart *part, const struct files *files)
{
    char *draft = output_checkpoint_draft(OUTPUT_CHECKPOINTS, part->step, part->generation);
    bool is_sent = true;
    for (size_t i = 0; is_sent && i < part->n_files; i++) {
        char *path = path_join(draft, part->files[i]->name);
        is_sent = send_file(writer, path, files, i);
        free(path);
        FAULT_POINT("checkpoint-shard");
    }
    free(draft);
    return is_sent;
}

static void report_skipped(const CheckpointPart *part, const struct error *why)
{
    fprintf(stderr, "troupe: the checkpoint of step %" PRId64 " was skipped: %s\n", part->step, why->message);
}

/* One more is kept than the job keeps, since another worker may never finish the newest. */
static void leave_in_outbox(struct writer *writer, const CheckpointPart *part, const struct files *files)
{
    struct error err = {"the scheduler is away"};
    const char *scratch = getenv(OUTPUT_SCRATCH_VARIABLE);
    uint32_t worker = actor_worker(writer->actor);
    if (scratch && outbox_add(scratch, worker, part, files ? files->contents : NULL, &err) == STATUS_OK)
        outbox_prune(scratch, worker, writer->keep + 1,
                     members_share_folder(writer->members) ? writer->members->folder : NULL);
    else
        report_skipped(part, &err);
}

/* Parts should arrive in order, and no faster than the scheduler takes them, so this first waits for the
 * outbox. */
static void store(struct writer *writer, CheckpointPart *part, const struct files *files)
{
    writer_await_outbox(writer);
    bool is_written = members_share_folder(writer->members) && write_to_shared_folder(writer, part, files);
    bool is_sent = !is_written && send_to_scheduler(writer, part, files);
    FAULT_POINT("checkpoint-state");

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_CHECKPOINT;
    report.checkpoint = part;
    if ((is_written || is_sent) && !actor_is_cut_off(writer->actor))
        actor_report(writer->actor, &report);
    else
        leave_in_outbox(writer, part, is_written ? NULL : files);
}

static struct mapping contents_of(const struct text *text)
{
    return (struct mapping){(const void *)text->data, text->length};
}

static enum status list_files(const struct writer *writer, struct files *out, struct error *err)
{
    out->first_mapped = 1 + (writer->state.length > 0);
    add_file(out, string_format("shard-%zu.safetensors", writer->rank), contents_of(&writer->shard));
    if (writer->state.length > 0)
        add_file(out, string_copy(CHECKPOINT_STATE_FILE), contents_of(&writer->state));

    enum status status = STATUS_OK;
    struct mapping file;
    for (size_t i = 0; status == STATUS_OK && i < writer->files.count; i++)
        if ((status = state_files_map(&writer->files, i, &file, err)) == STATUS_OK)
            add_file(out, string_format(CHECKPOINT_LARGE_STATE "%zu", i), file);
    return status;
}

static void *run_writer(void *context)
{
    struct writer *writer = context;
    struct files files = {.part = message_copy(&writer->part)};
    struct error err;
    if (list_files(writer, &files, &err) == STATUS_OK)
        store(writer, files.part, &files);
    else
        report_skipped(files.part, &err);

    for (size_t i = files.first_mapped; i < files.count; i++)
        file_unmap(&files.contents[i]);
    free(files.contents);
    message_free(files.part);
    state_files_close(&writer->files);
    if (writer->shard.capacity > MAX_KEPT_BYTES)
        text_free(&writer->shard);
    return NULL;
}

void writer_await_outbox(struct writer *writer)
{
    enum { POLL_US = 20000 };
    while (outbox_has_parts(getenv(OUTPUT_SCRATCH_VARIABLE), actor_worker(writer->actor)) &&
           !actor_is_cut_off(writer->actor)) {
        writer->written++; /* the node's work stands for ours */
        usleep(POLL_US);
    }
}

void writer_clear(struct writer *writer)
{
    writer_wait(writer);
    text_truncate(&writer->shard, 0);
    text_truncate(&writer->state, 0);
}

void writer_start(struct writer *writer, CheckpointFormat format, int64_t step,
                  const struct process_group *group)
{
    checkpoint_part__init(&writer->part);
    writer->part.format = format;
    writer->part.step = step;
    writer->part.generation = group->generation;
    writer->part.parts = (uint32_t)group->world_size;
    writer->rank = group->rank;
    writer->is_busy = pthread_create(&writer->thread, NULL, run_writer, writer) == 0;
    if (!writer->is_busy)
        run_writer(writer);
}

void writer_wait(struct writer *writer)
{
    if (writer->is_busy)
        pthread_join(writer->thread, NULL);
    writer->is_busy = false;
}

void writer_free(struct writer *writer)
{
    writer_wait(writer);
    text_free(&writer->shard);
    text_free(&writer->state);
    state_files_close(&writer->files);
}
