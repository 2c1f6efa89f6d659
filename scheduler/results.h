/* A job's results folder. Only the scheduler writes there. docs/results.md describes it. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "rpc/proto/scheduler.pb-c.h"

enum { RESULTS_FORMAT_VERSION = 1, RESULTS_MOST_LOG_BYTES = 16 << 20 };

/* The files that only grow, and so can be followed: the events, then a log for each rank. */
enum { JOURNAL_EVENTS, JOURNAL_FIRST_LOG };

struct results;

/* Refuses a folder that holds anything of an earlier run's. */
enum status results_create(const char *folder, const JobSpec *job, struct results **out, struct error *err);

/* Removes a file that never got its last chunk. Accepts NULL. */
void results_destroy(struct results *results);

enum status results_add_records(struct results *results, Record *const *records, size_t count,
                                struct error *err);

/* What would pass the limit is dropped, and the log says so. */
enum status results_add_output(struct results *results, uint32_t rank, ProtobufCBinaryData text,
                               struct error *err);

/* One file at a time. It appears whole, or not at all. */
enum status results_add_chunk(struct results *results, const FileChunk *chunk, struct error *err);

size_t results_journal_count(const struct results *results);

/* Returns the bytes read: 0 at the journal's end, or if it cannot be read. */
size_t results_read(const struct results *results, size_t journal, size_t offset, void *buffer,
                    size_t capacity);
