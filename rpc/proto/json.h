/* Messages as JSON, with their fields' names. A field of a oneof is left out unless it is set. */
#pragma once

#include "base/text.h"
#include "rpc/proto/executor.pb-c.h"

/* Appends an object. Its fields are int64, double, bool, string, such messages, and lists of int64s, strings
 * or such messages. */
void message_write_json(const void *message, struct text *out);

/* Appends it in quotes, made valid as by string_valid_utf8. */
void string_write_json(const char *string, struct text *out);

/* Appends a line of events.jsonl, or nothing for a record of a kind that this release does not know. */
void record_write_json(const Record *record, struct text *out);

/* A copy, with ? for every byte past ASCII unless the whole is UTF-8. The caller frees it. */
char *string_valid_utf8(const char *string);

/* The file must hold an object, which the caller releases with json_decref. The error names the path. */
struct json_t;
enum status json_read_file(const char *path, struct json_t **out, struct error *err);
