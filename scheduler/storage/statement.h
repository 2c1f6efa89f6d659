/* One SQL statement, for the files of the store. */
#pragma once

#include "scheduler/storage/store.h"

/* It may use any of :name, :value, :owner, :number, :last, :time and :message. */
struct statement {
    const char *sql, *name, *value, *owner;
    int64_t number, last;
    double time;
    const void *message;
    store_reader *read;
    void *context;
};

enum status store_run(struct store *store, struct statement statement, struct error *err);

/* Statements with no parameters and no results. */
enum status store_run_script(struct store *store, const char *sql, struct error *err);

/* A store_reader whose context is an int64_t. */
enum status store_take_number(void *context, int64_t number, const ProtobufCBinaryData blobs[2],
                              struct error *err);

/* Opens the database as it is. With no `path` it lies in memory. On success the caller owns *out. */
enum status database_open(const char *path, struct store **out, struct error *err);

/* As SQLite's GLOB. */
bool glob_matches(const char *glob, const char *string);
