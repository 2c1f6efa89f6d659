#include "scheduler/storage/statement.h"

#include "rpc/proto/message.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <unistd.h>

struct store {
    sqlite3 *database;
    char *path;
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

enum status store_run(struct store *store, struct statement statement, struct error *err)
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
    sqlite3_bind_text(AT(":owner"), statement.owner, -1, SQLITE_STATIC);
    sqlite3_bind_double(AT(":time"), statement.time);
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

enum status store_take_number(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                              struct error *err)
{
    (void)blobs, (void)err;
    *(int64_t *)context = number;
    return STATUS_OK;
}

enum status store_run_script(struct store *store, const char *sql, struct error *err)
{
    return sqlite3_exec(store->database, sql, NULL, NULL, NULL) == SQLITE_OK ? STATUS_OK : fail(store, err);
}

enum status database_open(const char *path, struct store **out, struct error *err)
{
    int fd =
        path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1; /* SQLite's other files take this mode */
    if (fd >= 0)
        close(fd);

    struct store *store = memory_new(1, sizeof *store);
    store->path = string_copy(path ? path : ":memory:");
    enum status status =
        sqlite3_open(store->path, &store->database) == SQLITE_OK ? STATUS_OK : fail(store, err);
    if (status == STATUS_OK)
        *out = store;
    else
        store_close(store);
    return status;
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
    return store_run(store, (struct statement){.sql = "BEGIN"}, err);
}

enum status store_commit(struct store *store, enum status status, struct error *err)
{
    if (status == STATUS_OK)
        status = store_run(store, (struct statement){.sql = "COMMIT"}, err);
    if (status != STATUS_OK)
        sqlite3_exec(store->database, "ROLLBACK", NULL, NULL, NULL);
    return status;
}

bool glob_matches(const char *glob, const char *string)
{
    return sqlite3_strglob(glob, string) == 0;
}
