/* What training decided about a job's tables: which columns are the inputs and how each is encoded, which
 * label is which class, and how numbers are written. It is stored in the weights, which are of no use without
 * it. */
#pragma once

#include "base/file.h"
#include "worker/data/table/vocabulary.h"

/* A categorical column makes one input for each category. A numeric column makes one input, and if training
 * had missing values, a second that is 1 where the value is missing. */
struct column {
    char *name;
    struct vocabulary *categories; /* NULL for numbers */
    bool has_missing;
    float mean; /* stands in for a missing value; NaN if it is not known */

    double sum; /* of the values that training has shown so far */
    size_t count;
};

struct notation {
    char mark;       /* the decimal mark; 0 if no number has shown it */
    bool is_grouped; /* the other of dot and comma sets thousands apart */
    bool is_mixed;   /* the training tables differ, so there is no mark; it is not stored */
};

/* A zeroed one is empty. */
struct schema {
    struct column *columns;
    size_t column_count;
    char *label; /* the name of the labels' column; NULL if it is not known */
    struct vocabulary labels;
    struct notation notation;
    struct strings missing_markers; /* none for the usual ones */

    bool is_by_position;  /* it is of one table, for a model that knows no names */
    bool is_learning;     /* the training tables that are being read add to the columns */
    struct text left_out; /* which columns and why, for people; it is not stored */
};

/* `name` is copied. */
struct column *schema_add_column(struct schema *schema, const char *name, bool is_categorical);

/* Call it after each list of tables. Ends the learning, and gives each new label one of the model's
 * `classes`. */
void schema_freeze(struct schema *schema, size_t classes);

/* The model's inputs that the columns make. */
size_t schema_inputs(const struct schema *schema);

/* Whether training had a missing value in every column. */
bool schema_expects_empty_rows(const struct schema *schema);

/* Explains, on one line, how the columns make that many inputs. */
void schema_describe(const struct schema *schema, struct text *out);

/* A row holds a number or NaN for each column, and for a category its place among the column's terms. */
void schema_encode(const struct schema *schema, const float *row, float *inputs);

/* Each differs if an input, or a class, has another meaning. */
uint64_t schema_digest_inputs(const struct schema *schema);
uint64_t schema_digest_classes(const struct schema *schema);

void schema_free(struct schema *schema);

/* schema_json.c */

/* The caller frees it. */
char *schema_to_json(const struct schema *schema, bool is_indented);

/* Reads any version, for a model with that many outputs. */
enum status schema_from_json(struct schema *schema, struct mapping json, size_t outputs, struct error *err);
