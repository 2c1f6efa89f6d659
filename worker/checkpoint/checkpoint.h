/* A checkpoint, opened for reading. Its tensors are addressed by name and offset, so any number of workers
 * can read what any number wrote. */
#pragma once

#include "base/numbers.h"
#include "rpc/proto/checkpoint.pb-c.h"
#include "rpc/proto/job.pb-c.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/checkpoint/state_files.h"

#define CHECKPOINT_STATE_FILE "state.pb"
#define CHECKPOINT_CLIENT_STATE "client-state"  /* in format 2, an entry of the first shard */
#define CHECKPOINT_LARGE_STATE "large-state-1." /* its version; the name ends with the file's index */

/* A zeroed one is closed. */
struct checkpoint {
    char *folder;
    CheckpointPart *manifest;
    TrainerState *state;
    struct safetensors *shards;
    size_t shard_count;
    struct state_files files; /* the loop may take them */
};

/* Checks every file's size and, with `verify`, its checksum. Errors name the file. */
enum status checkpoint_open(const char *folder, bool verify, struct checkpoint *out, struct error *err);

/* Opens the newest that is whole in a checkpoint's folder, a folder of them, or a run's folder. Appends a
 * line to `passed_over` for each newer one that is damaged. */
enum status checkpoint_open_newest(const char *path, struct checkpoint *out, struct text *passed_over,
                                   struct error *err);

/* `checkpoint` is the job's own newest, or closed. A job that has none may have been given one to resume
 * from, which this then opens. *is_inherited says whether an earlier job wrote the checkpoint. */
enum status checkpoint_choose(const JobSpec *job, struct checkpoint *checkpoint, bool *is_inherited,
                              struct error *err);

void checkpoint_close(struct checkpoint *checkpoint);

/* Gives back the memory of what has been read. */
void checkpoint_forget_pages(const struct checkpoint *checkpoint);

/* Copies some of a tensor's elements, or fails if any of them is missing. */
enum status checkpoint_read(const struct checkpoint *checkpoint, const char *array, const char *tensor,
                            struct range elements, float *out, struct error *err);
bool checkpoint_has_array(const struct checkpoint *checkpoint, const char *array);

/* In format 2: one whole entry of whichever shard has it, borrowed from the checkpoint. Takes `name`. */
enum status checkpoint_find_bytes(const struct checkpoint *checkpoint, char *name, ProtobufCBinaryData *out,
                                  struct error *err);

/* As the manifest has it. A file that `is_mapped` takes no memory meanwhile. */
uint64_t checkpoint_checksum(struct mapping file, bool is_mapped);

/* What a shard's file calls a parameter that is the client's own memory. The caller frees it. */
char *checkpoint_parameter_name(const char *tensor);

/* What a shard's file calls the part of a tensor that begins at `first`. The caller frees it. */
char *checkpoint_part_name(const char *array, const char *tensor, size_t first);
