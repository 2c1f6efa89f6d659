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
#include <xxhash.h>

enum { MAX_KEPT_BYTES = 64 << 20, PIECE_BYTES = 8 << 20 };

bool members_share_folder(const Members *members)
{
    return *members->folder && output_has_claim(members->folder, members->claim);
}

/* Each piece reaches the disk while the next is written, so no one call, not even the fsync, is long enough
 * to look like a stall. */
static enum status write_durably(struct writer *writer, const char *path, const struct text *bytes,
                                 struct error *err)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    enum status status = fd >= 0 ? STATUS_OK : error_set_errno(err, STATUS_FAILED, "create %s", path);
    for (size_t at = 0; status == STATUS_OK && at < bytes->length; at += PIECE_BYTES) {
        size_t count = size_min(PIECE_BYTES, bytes->length - at);
        status = file_write(fd, path, bytes->data + at, count, err);
        if (status == STATUS_OK && at + count < bytes->length &&
            sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) != 0 &&
            errno != ENOSYS)
            status = error_set_errno(err, STATUS_FAILED, "write %s", path);
        writer->written += count;
    }
    if (status == STATUS_OK && fsync(fd) != 0)
        status = error_set_errno(err, STATUS_FAILED, "write %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

/* Its files, by the part's own list. */
struct files {
    StoredFile entries[2], *list[2];
    const struct text *contents[2];
};

static void add_file(CheckpointPart *part, struct files *files, const char *name, const struct text *bytes)
{
    size_t i = part->n_files++;
    StoredFile *entry = files->list[i] = &files->entries[i];
    stored_file__init(entry);
    entry->name = (char *)name;
    entry->bytes = bytes->length;
    entry->checksum = XXH3_64bits(bytes->data, bytes->length);
    files->contents[i] = bytes;
    part->files = files->list;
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
        status = write_durably(writer, path, files->contents[i], &err);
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

/* Returns false if the scheduler is away, or goes away meanwhile. */
static bool send_to_scheduler(struct writer *writer, const CheckpointPart *part, const struct files *files)
{
    char *draft = output_checkpoint_draft(OUTPUT_CHECKPOINTS, part->step, part->generation);
    bool is_sent = true;
    for (size_t i = 0; is_sent && i < part->n_files; i++) {
        char *path = path_join(draft, part->files[i]->name);
        is_sent = actor_offer_file(writer->actor, path, message_bytes(files->contents[i]));
        free(path);
        FAULT_POINT("checkpoint-shard");
    }
    free(draft);
    return is_sent;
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
        fprintf(stderr, "troupe: the checkpoint of step %" PRId64 " was skipped: %s\n", part->step,
                err.message);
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

static void *run_writer(void *context)
{
    struct writer *writer = context;
    char name[48];
    snprintf(name, sizeof name, "shard-%zu.safetensors", writer->rank);

    CheckpointPart part = writer->part;
    struct files files;
    add_file(&part, &files, name, &writer->shard);
    if (writer->state.length > 0)
        add_file(&part, &files, CHECKPOINT_STATE_FILE, &writer->state);
    store(writer, &part, &files);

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
}
