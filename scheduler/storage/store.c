#include "scheduler/storage/store.h"

#include "base/memory.h"
#include "scheduler/storage/statement.h"

enum status store_flush_log(struct store *store, struct error *err)
{
    return store_run(store, (struct statement){.sql = "PRAGMA wal_checkpoint"}, err);
}

static enum status take_text(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                             struct error *err)
{
    (void)number, (void)err;
    text_append(context, blobs[0].data, blobs[0].len);
    return STATUS_OK;
}

enum status store_read_setting(struct store *store, const char *name, struct text *out, struct error *err)
{
    return store_run(store,
                     (struct statement){"SELECT 0, value FROM settings WHERE name = :name", name,
                                        .read = take_text, .context = out},
                     err);
}

enum status store_write_setting(struct store *store, const char *name, const char *value, struct error *err)
{
    return store_run(
        store, (struct statement){"REPLACE INTO settings VALUES (:name, :value)", name, .value = value}, err);
}

enum status store_write_node(struct store *store, const char *name, const void *hello, int drain,
                             struct error *err)
{
    const char *sql = hello ? "REPLACE INTO nodes VALUES (:name, :message, :number, NULL)"
                            : "DELETE FROM nodes WHERE name = :name";
    return store_run(store, (struct statement){sql, name, .number = drain, .message = hello}, err);
}

enum status store_write_outage(struct store *store, const char *node, const void *outage, struct error *err)
{
    return store_run(
        store,
        (struct statement){"UPDATE nodes SET outage = :message WHERE name = :name", node, .message = outage},
        err);
}

enum status store_read_nodes(struct store *store, store_reader *read, void *context, struct error *err)
{
    return store_run(
        store, (struct statement){"SELECT drain, hello, outage FROM nodes", .read = read, .context = context},
        err);
}

enum status store_write_owner(struct store *store, uint32_t number, const void *owner, struct error *err)
{
    return store_run(store,
                     (struct statement){"REPLACE INTO owners VALUES (:number, :message)", .number = number,
                                        .message = owner},
                     err);
}

enum status store_read_owners(struct store *store, store_reader *read, void *context, struct error *err)
{
    return store_run(store,
                     (struct statement){"SELECT number, owner FROM owners ORDER BY number", .read = read,
                                        .context = context},
                     err);
}

enum status store_add_job(struct store *store, uint32_t id, const void *submission, struct error *err)
{
    return store_run(store,
                     (struct statement){"INSERT INTO jobs VALUES (:number, :message)", .number = id,
                                        .message = submission},
                     err);
}

enum status store_replace_submission(struct store *store, uint32_t id, const void *submission,
                                     struct error *err)
{
    return store_run(store,
                     (struct statement){"UPDATE jobs SET submission = :message WHERE id = :number",
                                        .number = id, .message = submission},
                     err);
}

enum status store_update_job(struct store *store, uint32_t id, const void *progress, struct error *err)
{
    return store_run(store,
                     (struct statement){"REPLACE INTO progress VALUES (:number, :message)", .number = id,
                                        .message = progress},
                     err);
}

enum status store_remove_job(struct store *store, uint32_t id, struct error *err)
{
    static const char *const deletions[] = {"DELETE FROM jobs WHERE id = :number",
                                            "DELETE FROM progress WHERE id = :number",
                                            "DELETE FROM history WHERE id = :number"};
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(deletions); i++)
        status = store_run(store, (struct statement){deletions[i], .number = id}, err);
    return status;
}

enum status store_read_live_jobs(struct store *store, store_reader *read, void *context, struct error *err)
{
    return store_run(
        store,
        (struct statement){
            "SELECT id, submission, progress FROM jobs LEFT JOIN progress USING (id) ORDER BY id",
            .read = read, .context = context},
        err);
}

enum status store_read_last_id(struct store *store, int64_t *id, struct error *err)
{
    return store_run(store,
                     (struct statement){"SELECT seq FROM sqlite_sequence WHERE name = 'jobs'",
                                        .read = store_take_number, .context = id},
                     err);
}

enum status store_skip_ids(struct store *store, uint32_t last, struct error *err)
{
    enum status status = store_begin(store, err);
    if (status == STATUS_OK)
        status = store_add_job(store, last, NULL, err);
    if (status == STATUS_OK)
        status = store_remove_job(store, last, err);
    return store_commit(store, status, err);
}
