#include "worker/checkpoint/writer.h"

#include "base/fault.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/checkpoint.h"

#include <errno.h>
#include <fcntl.h>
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

static enum status store(struct writer *writer, const char *name, const struct text *bytes, StoredFile *out,
                         struct error *err)
{
    stored_file__init(out);
    out->name = (char *)name;
    out->bytes = bytes->length;
    out->checksum = XXH3_64bits(bytes->data, bytes->length);

    bool is_shared = members_share_folder(writer->members);
    char *draft = output_checkpoint_draft(is_shared ? writer->members->folder : OUTPUT_CHECKPOINTS,
                                          writer->part.step, writer->part.generation);
    char *path = path_join(draft, name);
    enum status status = is_shared ? folder_create_private(draft, err)
                         : actor_offer_file(writer->actor, path, message_bytes(bytes)) ? STATUS_OK
                                                                                       : STATUS_BROKEN;
    if (status == STATUS_OK && is_shared)
        status = write_durably(writer, path, bytes, err);
    free(path);
    free(draft);
    return status;
}

static void *run_writer(void *context)
{
    struct writer *writer = context;
    char name[48];
    snprintf(name, sizeof name, "shard-%zu.safetensors", writer->rank);

    struct error err;
    StoredFile files[2];
    CheckpointPart part = writer->part;
    part.files = (StoredFile *[]){&files[0], &files[1]};
    enum status status = store(writer, name, &writer->shard, &files[part.n_files++], &err);
    FAULT_POINT("checkpoint-shard");
    if (writer->shard.capacity > MAX_KEPT_BYTES)
        text_free(&writer->shard);
    if (status == STATUS_OK && writer->state.length > 0)
        status = store(writer, CHECKPOINT_STATE_FILE, &writer->state, &files[part.n_files++], &err);
    FAULT_POINT("checkpoint-state");
    if (status == STATUS_BROKEN) {
        fprintf(stderr, "troupe: a checkpoint was skipped, because the scheduler is away\n");
        return NULL;
    }

    ActorReport report = ACTOR_REPORT__INIT;
    report.kind_case = ACTOR_REPORT__KIND_CHECKPOINT;
    report.checkpoint = &part;
    if (status != STATUS_OK)
        part.error = err.message;
    actor_report(writer->actor, &report);
    return NULL;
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
