/* What the tables of one job have in common: which columns are the inputs, and which label is which class. It
 * is stored beside the model, which is of no use without it. */
#pragma once

#include "base/string_list.h"
#include "base/text.h"

#include <stdint.h>

struct label {
    char *name;
    double number; /* NaN unless the name is one */
    int32_t class; /* once it is settled */
};

/* A zeroed one is empty. */
struct schema {
    struct strings columns;
    struct label *labels; /* in the order that they were met */
    size_t label_count, settled;
    struct json_t *places; /* in `labels`, by name */
};

/* The label's place in `labels`, where it is added if it is new. */
size_t schema_meet(struct schema *schema, const char *name, double number);

/* Gives each new label one of the model's `classes`. If all are class numbers, each is itself. Otherwise they
 * take the free ones in their sorted order. */
void schema_settle(struct schema *schema, size_t classes);

/* NULL if no label has that class. */
const char *schema_label_of(const struct schema *schema, int32_t class);

void schema_write(const struct schema *schema, struct text *out);
enum status schema_read(struct schema *schema, const char *path, size_t classes, struct error *err);
void schema_free(struct schema *schema);
