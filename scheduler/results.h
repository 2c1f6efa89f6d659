/* A job's results folder, which docs/results.md describes. No file of it is kept open, so that thousands of
 * jobs cost no descriptors. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/scheduler.pb-c.h"

enum { RESULTS_FORMAT_VERSION = 1, RESULTS_MOST_LOG_BYTES = 16 << 20 };

struct results {
    char *folder;
    bool is_durable; /* the cursor is kept in a file, for a scheduler that restarts */

    /* This is a stored format. */
    struct cursor {
        uint64_t size;        /* of events.jsonl; what follows was not acknowledged, and will come again */
        uint64_t next_record; /* every Record.number below it is there */
        uint64_t formed;      /* the generation of the latest Formation */
    } cursor;
};

/* Refuses a folder that holds anything of an earlier run's. */
enum status results_create(struct results *results, const char *description, struct error *err);

/* After a restart. */
enum status results_reopen(struct results *results, const char *description, struct error *err);

/* Passes over those that it has. */
enum status results_add_records(struct results *results, Record *const *records, size_t count,
                                struct error *err);

/* What would pass the limit is dropped, and the log says so. */
enum status results_add_output(const struct results *results, uint32_t journal, ProtobufCBinaryData text,
                               struct error *err);

/* Removes the cursor, and what never became whole. */
void results_finish(const struct results *results);

size_t results_size(const char *folder, uint32_t journal);

/* Returns the bytes read: 0 at the journal's end, or if it cannot be read. */
size_t results_read(const char *folder, uint32_t journal, uint64_t offset, void *buffer, size_t capacity);

/* Whether a file or folder of that name is the scheduler's own, or is not whole. It suits folder_list. */
bool results_hide(const char *path, const char *name);

static inline int64_t results_step(const struct results *results)
{
    return (int64_t)(results->cursor.next_record >> OUTPUT_RECORD_STEP_SHIFT);
}
