/* The database's tables. A new one is made as version 1, and then migrated like any other. */
#include "base/memory.h"
#include "scheduler/storage/history.h"
#include "scheduler/storage/statement.h"

static enum status create_version_1(struct store *store, struct error *err)
{
    return store_run_script(
        store,
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);"
        "CREATE TABLE nodes (name TEXT PRIMARY KEY, hello BLOB NOT NULL, drain INTEGER NOT NULL);"
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, submission BLOB NOT NULL);"
        "CREATE TABLE progress (id INTEGER PRIMARY KEY, progress BLOB NOT NULL);"
        "CREATE TABLE history (id INTEGER PRIMARY KEY, news BLOB NOT NULL);"
        "PRAGMA user_version = 1",
        err);
}

/* The index has all that ended jobs are searched by, so a search reads only the records that it finds. */
static enum status migrate_to_version_2(struct store *store, struct error *err)
{
    enum status status = store_run_script(
        store,
        "ALTER TABLE nodes ADD COLUMN outage BLOB;"
        "CREATE TABLE owners (number INTEGER PRIMARY KEY, owner BLOB NOT NULL);"
        "ALTER TABLE history RENAME TO history_1;"
        "CREATE TABLE history (id INTEGER PRIMARY KEY, is_actor INTEGER NOT NULL,"
        "    owner TEXT NOT NULL, name TEXT NOT NULL, state TEXT NOT NULL, ended REAL NOT NULL,"
        "    news BLOB NOT NULL);"
        "CREATE INDEX listing ON history (is_actor, id, owner, name, state, ended)",
        err);
    if (status == STATUS_OK)
        status = store_run(
            store,
            (struct statement){"SELECT id, news FROM history_1", .read = history_migrate, .context = store},
            err);
    return status == STATUS_OK ? store_run_script(store, "DROP TABLE history_1; PRAGMA user_version = 2", err)
                               : status;
}

static enum status (*const migrations[])(struct store *, struct error *) = {create_version_1,
                                                                            migrate_to_version_2};

static enum status prepare_schema(struct store *store, const char *path, struct error *err)
{
    int64_t version = 0, newest = COUNT_OF(migrations);
    if (store_run(store,
                  (struct statement){"PRAGMA user_version", .read = store_take_number, .context = &version},
                  err) != STATUS_OK)
        return STATUS_INVALID;
    if (version < 0 || version > newest)
        return error_set(err, STATUS_INVALID,
                         "%s has the schema version %lld, and this troupe reads up to %lld", path,
                         (long long)version, (long long)newest);

    enum status status = store_run_script(store, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL", err);
    if (status != STATUS_OK || version == newest)
        return status;

    status = store_begin(store, err);
    for (; status == STATUS_OK && version < newest; version++)
        status = migrations[version](store, err);
    return store_commit(store, status, err);
}

enum status store_open(const char *path, struct store **out, struct error *err)
{
    struct store *store = NULL;
    enum status status = database_open(path, &store, err);
    if (status == STATUS_OK)
        status = prepare_schema(store, path ? path : "", err);
    if (status == STATUS_OK)
        *out = store;
    else
        store_close(store);
    return status;
}
