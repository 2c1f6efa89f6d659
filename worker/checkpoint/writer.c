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

enum { PIECE_BYTES = 8 << 20 };

bool members_share_folder(const Members *members)
{
    return *members->folder && output_has_claim(members->folder, members->claim);
}

/* One worker's files of a checkpoint. */
struct files {
    CheckpointPart *part;     /* which lists them */
    struct mapping *contents; /* by file */
    bool *are_mapped;         /* likewise; the others are memory */
    size_t count;
};

/* Pieces are read in order. A mapped file gives back the pages of the one before, so it takes no memory. */
static ProtobufCBinaryData read_piece(const struct files *files, size_t index, size_t at)
{
    struct mapping file = files->contents[index];
    if (files->are_mapped[index])
        file_forget_pages(file);
    return (ProtobufCBinaryData){size_min(PIECE_BYTES, file.size - at), (uint8_t *)file.bytes + at};
}

/* Takes `name`. */
static void add_file(struct files *files, char *name, struct mapping contents, bool is_mapped)
{
    files->are_mapped = memory_grow(files->are_mapped, files->count, sizeof *files->are_mapped);
    files->are_mapped[files->count] = is_mapped;
    *APPEND(files->contents, files->count) = contents;
    StoredFile *entry = *MESSAGE_APPEND(files->part, files) = message_create(&stored_file__descriptor);
    entry->name = name;
    entry->bytes = contents.size;
    entry->checksum = checkpoint_checksum(contents, is_mapped);
}

/* Filling the page cache, and emptying it again as the checkpoint is pruned, takes more of the cores than all
 * the rest. So whole pages go past it, on a file system that allows that. */
static enum status write_piece(int fd, const char *path, ProtobufCBinaryData piece, struct error *err)
{
    enum { PAGE_BYTES = 4096, BLOCK_BYTES = 64 << 10 /* the largest that a disk has */ };
    size_t whole = (uintptr_t)piece.data % PAGE_BYTES ? 0 : piece.len / BLOCK_BYTES * BLOCK_BYTES;
    fcntl(fd, F_SETFL, O_DIRECT);
    enum status status = file_write(fd, path, piece.data, whole, err);
    fcntl(fd, F_SETFL, 0);
    return status == STATUS_OK ? file_write(fd, path, piece.data + whole, piece.len - whole, err) : status;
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
        status = write_piece(fd, path, piece, err);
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

static enum status list_files(struct writer *writer, struct files *out, struct error *err)
{
    struct mapping file;
    enum status status = shard_image_contents(&writer->shard, &file, err);
    if (status != STATUS_OK)
        return status;

    add_file(out, string_format("shard-%zu.safetensors", writer->rank), file, writer->shard.is_in_file);
    if (writer->state.length > 0)
        add_file(out, string_copy(CHECKPOINT_STATE_FILE), contents_of(&writer->state), false);
    for (size_t i = 0; status == STATUS_OK && i < writer->files.count; i++)
        if ((status = state_files_map(&writer->files, i, &file, err)) == STATUS_OK)
            add_file(out, string_format(CHECKPOINT_LARGE_STATE "%zu", i), file, true);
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

    for (size_t i = 1; i < files.count; i++) /* the first is the image's */
        if (files.are_mapped[i])
            file_unmap(&files.contents[i]);
    free(files.are_mapped);
    free(files.contents);
    message_free(files.part);
    state_files_close(&writer->files);
    shard_image_end(&writer->shard);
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
    shard_image_free(&writer->shard);
    text_free(&writer->state);
    state_files_close(&writer->files);
}
