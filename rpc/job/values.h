/* The types that keys have. */
#pragma once

#include "rpc/job/keys.h"

/* Plain ones, in values.c. */
extern const struct key_type key_integer, key_number, key_boolean, key_choice, key_duration, key_name;
extern const struct key_type key_path, key_pair, key_workers;

/* In resources.c. */
extern const struct key_type key_gpus, key_bytes;

/* In lists.c. */
extern const struct key_type key_words, key_paths, key_map, key_requirements;

/* Those with keys of their own, in plugins.c and sources.c. */
extern const struct key_type key_model, key_callbacks, key_sources;

/* The rest serves those files. */

/* The scalar's text. NULL, after reporting an error at `key`, if the node is anything else. */
const char *value_scalar(const struct key_reader *reader, const char *key, const struct node *node,
                         const char *expected);

/* An absolute path, which the caller frees. NULL after reporting an error at `key`. */
char *value_path(const struct key_reader *reader, const char *key, const struct node *node);

/* `words` ends with NULL. */
void value_report_unknown(const struct key_reader *reader, const char *key, const char *name,
                          const char *const *words);

/* Appends a YAML scalar that reads back as `string`, in a block or inside braces. */
void value_write_string(const char *string, struct text *out);
void value_write_strings(char *const *strings, size_t count, struct text *out);
