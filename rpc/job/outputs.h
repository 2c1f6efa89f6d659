/* Names within a job's results, which its workers and the scheduler must both know. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OUTPUT_MODEL "model.safetensors"
#define OUTPUT_CONFIG "config.json"
#define OUTPUT_GENERATION_CONFIG "generation_config.json"
#define OUTPUT_CHECKPOINTS "checkpoints"
#define OUTPUT_FILES "files"              /* what the job wrote in its working directory */
#define OUTPUT_NODE_FILES "files-by-node" /* copies that were unfinished, or whose name was taken */
#define OUTPUT_PRIVATE ".troupe"          /* bookkeeping, which is no result */
#define OUTPUT_PRIVATE_SCRATCH \
    OUTPUT_PRIVATE "/scratch"                /* the workers' scratch folder under `troupe run` \
                                              */
#define OUTPUT_CLAIM ".troupe-job"           /* in checkpoint.dir: which job is using it */
#define OUTPUT_SAVED_WEIGHTS "saved-weights" /* in a checkpoint: what callbacks had saved by then */
#define OUTPUT_MANIFEST "manifest.json"
#define OUTPUT_SCHEMA "table.json"
#define OUTPUT_TRACE "trace"
#define OUTPUT_EVENTS "events.jsonl"
#define OUTPUT_TRACE_LINES "phases.jsonl"
#define OUTPUT_PARTIAL ".partial" /* ends the name of what is not whole yet */
#define OUTPUT_DRAFT_GLOB ".[0-9]*-[0-9]*" OUTPUT_PARTIAL

/* Names a folder for what a worker needs for a moment, since its working directory is among the results. */
#define OUTPUT_SCRATCH_VARIABLE "TROUPE_SCRATCH"

enum { OUTPUT_RECORD_STEP_SHIFT = 24 }; /* see Record.number */

/* Refuses a folder that holds anything of an earlier run's. */
enum status output_check_unused(const char *folder, struct error *err);

/* Whether a plugin may write a file of that name. */
enum status output_check_name(const char *name, struct error *err);

/* Whether `folder` is the one in which that claim was written, and not just another of the same path. An
 * empty claim always holds. */
bool output_has_claim(const char *folder, const char *claim);

/* A checkpoint's folder, and the one that it is put together in. The caller frees each. */
char *output_checkpoint(const char *folder, int64_t step);
char *output_checkpoint_draft(const char *folder, int64_t step, uint64_t generation);

/* The steps of the checkpoints' folders in `folder`, newest first. The caller frees them. */
int64_t *output_list_checkpoints(const char *folder, size_t *count);

/* The files that only grow, and so can be followed: the events, then for each rank its log and a command's
 * stderr. */
enum { JOURNAL_EVENTS, JOURNAL_FIRST_LOG };

static inline uint32_t journal_of_rank(uint32_t rank, bool is_stderr)
{
    return JOURNAL_FIRST_LOG + 2 * rank + is_stderr;
}

static inline uint32_t journal_rank(uint32_t journal)
{
    return (journal - JOURNAL_FIRST_LOG) / 2;
}

static inline bool journal_is_stderr(uint32_t journal)
{
    return (journal - JOURNAL_FIRST_LOG) % 2;
}
