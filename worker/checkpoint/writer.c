#include "worker/checkpoint/writer.h"

#include "base/fault.h"
#include "base/file.h"
#include "base/memory.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

enum { MOST_KEPT_BYTES = 64 << 20 };

static enum status store(const struct writer *writer, const char *name, const struct text *bytes,
                         StoredFile *out, struct error *err)
{
    stored_file__init(out);
    out->name = (char *)name;
    out->bytes = bytes->length;
    out->checksum = XXH3_64bits(bytes->data, bytes->length);

    bool is_shared = *writer->folder;
    char *draft = output_checkpoint_draft(is_shared ? writer->folder : OUTPUT_CHECKPOINTS, writer->part.step,
                                          writer->part.generation);
    char *path = path_join(draft, name);
    enum status status = is_shared ? folder_create(draft, err)
                         : actor_offer_file(writer->actor, path, message_bytes(bytes)) ? STATUS_OK
                                                                                       : STATUS_BROKEN;
    if (status == STATUS_OK && is_shared)
        status = file_create(path, bytes->data, bytes->length, true, err);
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
    if (writer->shard.capacity > MOST_KEPT_BYTES)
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

void writer_start(struct writer *writer)
{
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
