/* A job's results folder, which docs/results.md describes. No file of it is kept open, so that thousands of
 * jobs cost no descriptors.
 *
 * results_sync and results_finish do not read the cursor, and so may run on an I/O thread. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/scheduler.pb-c.h"
#include "scheduler/storage/log_times.h"
#include "scheduler/storage/logs.h"

enum { RESULTS_FORMAT_VERSION = 1 };

struct results {
    char *folder;
    bool is_durable; /* the cursor is kept in a file, for a scheduler that restarts */

    /* This is a stored format. */
    struct cursor {
        uint64_t size;        /* of events.jsonl; what follows was not acknowledged, and will come again */
        uint64_t next_record; /* every Record.number below it is there */
        uint64_t formed;      /* the generation of the latest GroupReady */
    } cursor;
};

/* With `has_secrets`, only its owner can read the description. */
enum status results_create(struct results *results, const char *description, bool has_secrets,
                           struct error *err);
enum status results_replace_description(const char *folder, const char *description, struct error *err);
bool results_exist(const char *folder);

/* After a restart. */
enum status results_reopen(struct results *results, struct error *err);

/* For another start of a `troupe run`. It drops the `end` event, and may be repeated. */
enum status results_continue(struct results *results, struct error *err);

/* Puts the events, and the names of the folder's files, on the disk. */
enum status results_sync(const struct results *results, struct error *err);

/* Skips numbered records that it already has. */
enum status results_add_records(struct results *results, Record *const *records, size_t count,
                                struct error *err);

/* A group that was restored numbers its records again from there. */
void results_note_group(struct results *results, const GroupReady *ready);

/* As log_append. Only results that are durable keep its time. */
enum status results_add_output(const struct results *results, uint32_t journal, struct log_entry entry,
                               uint64_t unread, struct error *err);

/* Removes the cursor, and any files that workers did not finish sending. */
void results_finish(const struct results *results);

/* Whether their owner has had all of them since the job ended. */
enum status results_set_fetched(const char *folder, bool are_fetched, struct error *err);
bool results_are_fetched(const char *folder);

/* A journal as it lies on the disk. Reading returns the bytes read: 0 at its end, or if it cannot be read. */
size_t results_size(const char *folder, uint32_t journal);
size_t results_read(const char *folder, uint32_t journal, uint64_t offset, void *buffer, size_t capacity);

/* The same by the offsets of scheduler/storage/logs.h, which count what a full log has dropped. */
uint64_t results_length(const char *folder, uint32_t journal);
size_t results_follow(const char *folder, uint32_t journal, uint64_t *offset, void *buffer, size_t capacity);
uint64_t results_find_tail(const char *folder, uint32_t journal, uint64_t lines);
struct log_pieces results_read_times(const char *folder, uint32_t journal, uint64_t from, uint64_t to);

/* Whether clients are not shown that file: it is the scheduler's bookkeeping, or is still being written. */
bool results_hide(const char *name);

static inline int64_t results_step(const struct results *results)
{
    return (int64_t)(results->cursor.next_record >> OUTPUT_RECORD_STEP_SHIFT);
}
