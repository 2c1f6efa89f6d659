/* The scheduler's SQLite database. A change is on the disk when its call, or store_commit, returns.
 * Deciding thread only: a decision is stored before it is acted on. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

#define STORE_FILE_NAME "troupe.db"

struct store;

/* With no `path` it lies in memory. An older one is migrated. On success the caller owns *out. */
enum status store_open(const char *path, struct store **out, struct error *err);

/* Copies what is in SQLite's write-ahead log to the main file. */
enum status store_flush_log(struct store *store, struct error *err);

/* Accepts NULL. */
void store_close(struct store *store);

/* A transaction. Committing takes the status so far, and rolls back if that is a failure. */
enum status store_begin(struct store *store, struct error *err);
enum status store_commit(struct store *store, enum status status, struct error *err);

/* Appends nothing if it is not set. */
enum status store_read_setting(struct store *store, const char *name, struct text *out, struct error *err);
enum status store_write_setting(struct store *store, const char *name, const char *value, struct error *err);

/* Gets each row of a query: a number, and up to two messages' bytes. */
typedef enum status store_reader(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                                 struct error *err);

/* `hello` is a NodeHello; NULL removes the node. Rows are its drain, its hello and its StoredOutage,
 * which is empty unless one was written after the hello. */
enum status store_write_node(struct store *store, const char *name, const void *hello, int drain,
                             struct error *err);
enum status store_write_outage(struct store *store, const char *node, const void *outage, struct error *err);
enum status store_read_nodes(struct store *store, store_reader *read, void *context, struct error *err);

/* Rows are an owner's number and its StoredOwner, in order. */
enum status store_write_owner(struct store *store, uint32_t number, const void *owner, struct error *err);
enum status store_read_owners(struct store *store, store_reader *read, void *context, struct error *err);

/* A job has a Submission and a StoredJob, until it goes to history.h. A new id must be above the last. */
enum status store_add_job(struct store *store, uint32_t id, const void *submission, struct error *err);
enum status store_replace_submission(struct store *store, uint32_t id, const void *submission,
                                     struct error *err);
enum status store_update_job(struct store *store, uint32_t id, const void *progress, struct error *err);
enum status store_remove_job(struct store *store, uint32_t id, struct error *err);

/* In the order of their ids. */
enum status store_read_live_jobs(struct store *store, store_reader *read, void *context, struct error *err);

/* The highest that was ever given out. Leaves *id alone if none was. */
enum status store_read_last_id(struct store *store, int64_t *id, struct error *err);
enum status store_skip_ids(struct store *store, uint32_t last, struct error *err);
