#include "scheduler/storage/store.h"

#include "rpc/proto/message.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <unistd.h>

struct store {
    sqlite3 *database;
    char *path;
};

/* A statement may use any of :name, :value, :number, :last and :message. */
struct statement {
    const char *sql, *name, *value;
    int64_t number, last;
    const void *message;
    store_reader *read;
    void *context;
};

static enum status fail(const struct store *store, struct error *err)
{
    return error_set(err, STATUS_FAILED, "%s: %s", store->path, sqlite3_errmsg(store->database));
}

static ProtobufCBinaryData column(sqlite3_stmt *row, int index)
{
    if (index >= sqlite3_column_count(row))
        return (ProtobufCBinaryData){0};
    uint8_t *bytes = (uint8_t *)sqlite3_column_blob(row, index);
    return (ProtobufCBinaryData){(size_t)sqlite3_column_bytes(row, index), bytes};
}

static enum status run(struct store *store, struct statement statement, struct error *err)
{
    sqlite3_stmt *prepared;
    if (sqlite3_prepare_v2(store->database, statement.sql, -1, &prepared, NULL) != SQLITE_OK)
        return fail(store, err);

    struct text packed = {0};
    if (statement.message)
        message_pack(statement.message, &packed);
#define AT(name) prepared, sqlite3_bind_parameter_index(prepared, name)
    sqlite3_bind_text(AT(":name"), statement.name, -1, SQLITE_STATIC);
    sqlite3_bind_text(AT(":value"), statement.value, -1, SQLITE_STATIC);
    sqlite3_bind_int64(AT(":number"), statement.number);
    sqlite3_bind_int64(AT(":last"), statement.last);
    sqlite3_bind_blob64(AT(":message"), text_string(&packed), packed.length, SQLITE_STATIC);
#undef AT

    enum status status = STATUS_OK;
    for (int code; status == STATUS_OK && (code = sqlite3_step(prepared)) != SQLITE_DONE;) {
        if (code != SQLITE_ROW)
            status = fail(store, err);
        else if (statement.read)
            status = statement.read(statement.context, sqlite3_column_int64(prepared, 0),
                                    (ProtobufCBinaryData[]){column(prepared, 1), column(prepared, 2)}, err);
    }
    sqlite3_finalize(prepared);
    text_free(&packed);
    return status;
}

static enum status take_number(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                               struct error *err)
{
    (void)blobs, (void)err;
    *(int64_t *)context = number;
    return STATUS_OK;
}

static enum status prepare_schema(struct store *store, struct error *err)
{
    static const char schema[] =
        "BEGIN;"
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);"
        "CREATE TABLE nodes (name TEXT PRIMARY KEY, hello BLOB NOT NULL, drain INTEGER NOT NULL);"
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, submission BLOB NOT NULL);"
        "CREATE TABLE progress (id INTEGER PRIMARY KEY, progress BLOB NOT NULL);"
        "CREATE TABLE history (id INTEGER PRIMARY KEY, news BLOB NOT NULL);"
        "PRAGMA user_version = 1;"
        "COMMIT";
    int64_t version = 0;
    enum status status =
        run(store, (struct statement){"PRAGMA user_version", .read = take_number, .context = &version}, err);
    if (status != STATUS_OK)
        return STATUS_INVALID;
    if (version > STORE_SCHEMA_VERSION)
        return error_set(err, STATUS_INVALID,
                         "%s has the schema version %lld, and this troupe reads up to %d", store->path,
                         (long long)version, STORE_SCHEMA_VERSION);

    bool good = sqlite3_exec(store->database, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL", NULL,
                             NULL, NULL) == SQLITE_OK &&
                (version > 0 || sqlite3_exec(store->database, schema, NULL, NULL, NULL) == SQLITE_OK);
    return good ? STATUS_OK : fail(store, err);
}

enum status store_open(const char *path, struct store **out, struct error *err)
{
    int fd =
        path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1; /* SQLite's other files take this mode */
    if (fd >= 0)
        close(fd);

    struct store *store = memory_new(1, sizeof *store);
    store->path = string_copy(path ? path : ":memory:");
    enum status status = sqlite3_open(store->path, &store->database) == SQLITE_OK ? prepare_schema(store, err)
                                                                                  : fail(store, err);
    if (status == STATUS_OK)
        *out = store;
    else
        store_close(store);
    return status;
}

enum status store_flush_log(struct store *store, struct error *err)
{
    return run(store, (struct statement){.sql = "PRAGMA wal_checkpoint"}, err);
}

void store_close(struct store *store)
{
    if (!store)
        return;
    sqlite3_close(store->database);
    free(store->path);
    free(store);
}

enum status store_begin(struct store *store, struct error *err)
{
    return run(store, (struct statement){.sql = "BEGIN"}, err);
}

enum status store_commit(struct store *store, enum status status, struct error *err)
{
    if (status == STATUS_OK)
        status = run(store, (struct statement){.sql = "COMMIT"}, err);
    if (status != STATUS_OK)
        sqlite3_exec(store->database, "ROLLBACK", NULL, NULL, NULL);
    return status;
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
    return run(store,
               (struct statement){"SELECT 0, value FROM settings WHERE name = :name", name, .read = take_text,
                                  .context = out},
               err);
}

enum status store_write_setting(struct store *store, const char *name, const char *value, struct error *err)
{
    return run(store,
               (struct statement){"REPLACE INTO settings VALUES (:name, :value)", name, .value = value}, err);
}

enum status store_write_node(struct store *store, const char *name, const void *hello, int drain,
                             struct error *err)
{
    const char *sql = hello ? "REPLACE INTO nodes VALUES (:name, :message, :number)"
                            : "DELETE FROM nodes WHERE name = :name";
    return run(store, (struct statement){sql, name, .number = drain, .message = hello}, err);
}

enum status store_read_nodes(struct store *store, store_reader *read, void *context, struct error *err)
{
    return run(store, (struct statement){"SELECT drain, hello FROM nodes", .read = read, .context = context},
               err);
}

enum status store_add_job(struct store *store, const void *submission, uint32_t *id, struct error *err)
{
    enum status status = run(
        store, (struct statement){"INSERT INTO jobs (submission) VALUES (:message)", .message = submission},
        err);
    *id = (uint32_t)sqlite3_last_insert_rowid(store->database);
    return status;
}

enum status store_replace_submission(struct store *store, uint32_t id, const void *submission,
                                     struct error *err)
{
    return run(store,
               (struct statement){"UPDATE jobs SET submission = :message WHERE id = :number", .number = id,
                                  .message = submission},
               err);
}

enum status store_update_job(struct store *store, uint32_t id, const void *progress, struct error *err)
{
    return run(store,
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
        status = run(store, (struct statement){deletions[i], .number = id}, err);
    return status;
}

enum status store_end_job(struct store *store, uint32_t id, const void *update, struct error *err)
{
    enum status status = store_remove_job(store, id, err);
    if (status != STATUS_OK)
        return status;
    return run(
        store,
        (struct statement){"INSERT INTO history VALUES (:number, :message)", .number = id, .message = update},
        err);
}

enum status store_read_live_jobs(struct store *store, store_reader *read, void *context, struct error *err)
{
    return run(store,
               (struct statement){
                   "SELECT id, submission, progress FROM jobs LEFT JOIN progress USING (id) ORDER BY id",
                   .read = read, .context = context},
               err);
}

enum status store_read_ended_jobs(struct store *store, uint32_t first, uint32_t last, store_reader *read,
                                  void *context, struct error *err)
{
    return run(
        store,
        (struct statement){"SELECT id, news FROM history WHERE id BETWEEN :number AND :last ORDER BY id",
                           .number = first, .last = last, .read = read, .context = context},
        err);
}

enum status store_read_last_id(struct store *store, int64_t *id, struct error *err)
{
    return run(store,
               (struct statement){"SELECT seq FROM sqlite_sequence WHERE name = 'jobs'", .read = take_number,
                                  .context = id},
               err);
}

enum status store_skip_ids(struct store *store, uint32_t last, struct error *err)
{
    enum status status = store_begin(store, err);
    if (status == STATUS_OK)
        status =
            run(store, (struct statement){"INSERT INTO jobs VALUES (:number, x'')", .number = last}, err);
    if (status == STATUS_OK)
        status = store_remove_job(store, last, err);
    return store_commit(store, status, err);
}
