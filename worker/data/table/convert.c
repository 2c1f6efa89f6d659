#include "worker/data/table/convert.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "base/spelling.h"
#include "base/spool.h"
#include "worker/data/table/advice.h"
#include "worker/data/table/notation.h"
#include "worker/data/table/numeric_header.h"
#include "worker/data/table/value.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CATEGORIES = 1 << 16 };

struct conversion {
    const struct table *table;
    const struct source_request *request;
    size_t *columns;  /* for each of the schema's columns, its position in the table */
    bool *is_numeric; /* likewise by the schema's column */
    size_t least_width;

    /* Of one pass over the rows, with one decimal mark */
    struct rows rows;
    struct mark_evidence evidence;
    size_t numbers_read;
    bool met_other_mark; /* the pass failed at a number with the other decimal mark */
};

#define REFUSE(conversion, column, ...) \
    table_refuse_cell((conversion)->table, rows_place(&(conversion)->rows, column), __VA_ARGS__)

static enum status refuse_text(struct conversion *conversion, size_t column, struct error *err)
{
    const struct source_request *request = conversion->request;
    struct cell cell = rows_cell(&conversion->rows, column);
    conversion->met_other_mark =
        value_read(cell, 0, &request->schema->missing_markers, &(struct decimal){0}) == VALUE_NUMBER;
    if (conversion->met_other_mark)
        return REFUSE(conversion, column, err, "is not a number with a decimal %s, as the others are",
                      conversion->evidence.mark == '.' ? "point" : "comma");

    struct text advice = {0};
    bool may_be_categorical = request->schema->is_learning && column != conversion->table->label &&
                              !conversion->evidence.columns[column].has_fraction;
    advise_on_stray_text(request->table, csv_cell_string(&conversion->rows.csv, cell),
                         conversion->table->names.items[column], may_be_categorical, &advice);
    enum status status = REFUSE(conversion, column, err, "is not a number; %s", advice.data);
    text_free(&advice);
    return status;
}

/* A missing value is NaN. */
static enum status read_number(struct conversion *conversion, size_t column, float *out, struct error *err)
{
    struct decimal number;
    enum value_kind kind = value_read(rows_cell(&conversion->rows, column), conversion->evidence.mark,
                                      &conversion->request->schema->missing_markers, &number);
    if (kind == VALUE_TEXT)
        return refuse_text(conversion, column, err);
    if (kind == VALUE_MISSING) {
        *out = NAN;
        return STATUS_OK;
    }
    if (fabs(number.value) > FLT_MAX)
        return REFUSE(conversion, column, err, "is beyond single precision");

    mark_evidence_add(&conversion->evidence, &conversion->rows, column, &number);
    conversion->numbers_read++;
    *out = (float)number.value;
    return STATUS_OK;
}

/* Sets *out to NAME_ABSENT for a new term. A spelling that resembles a frozen term counts as that term, as
 * with the names of columns. If it resembles another new term, the job must say whether they are the same. */
static enum status find_term(struct conversion *conversion, size_t column, struct vocabulary *vocabulary,
                             const char *spelling, size_t *out, struct error *err)
{
    const char *policy = conversion->request->table->spellings;
    if (rows_cell(&conversion->rows, column).quoting == CELL_BADLY_QUOTED)
        return REFUSE(
            conversion, column, err,
            "begins with a quote, and does not end with one; in a quoted cell, write each quote twice");

    *out = vocabulary_find(vocabulary, spelling);
    if (*out != NAME_ABSENT || strcmp(policy, "keep") == 0)
        return STATUS_OK;
    *out = vocabulary_find_similar(vocabulary, spelling);
    if (*out == NAME_ABSENT)
        return STATUS_OK;

    if (*out >= vocabulary->frozen && strcmp(policy, "merge") != 0)
        return REFUSE(
            conversion, column, err,
            "may be another spelling of %s; set data.table.spellings to merge if such values are one, "
            "or to keep if they are two",
            format_quoted(vocabulary->terms[*out].name).string);
    vocabulary_add_spelling(vocabulary, spelling, *out);
    return STATUS_OK;
}

/* A missing value is the category with the empty name. What has no category is NaN. */
static enum status read_category(struct conversion *conversion, size_t column, struct vocabulary *categories,
                                 float *out, struct error *err)
{
    const struct source_request *request = conversion->request;
    struct cell cell = rows_cell(&conversion->rows, column);
    bool is_missing = value_is_missing(cell, &request->schema->missing_markers);
    const char *spelling = is_missing ? "" : csv_cell_string(&conversion->rows.csv, cell);
    size_t place = NAME_ABSENT;
    enum status status = find_term(conversion, column, categories, spelling, &place, err);
    if (status != STATUS_OK)
        return status;

    if (place == NAME_ABSENT && request->schema->is_learning)
        place = vocabulary_add(categories, spelling);
    if (place == NAME_ABSENT && !is_missing && strcmp(request->table->unseen_categories, "ignore") != 0)
        return REFUSE(conversion, column, err,
                      "is not among the categories that training saw; correct it, or set "
                      "data.table.unseen_categories=ignore to give it none of them");
    if (place == MAX_CATEGORIES)
        return REFUSE(conversion, column, err, "passes the limit of %d categories in a column",
                      MAX_CATEGORIES);
    *out = place == NAME_ABSENT ? NAN : (float)place;
    return STATUS_OK;
}

static enum status read_input(struct conversion *conversion, size_t index, float *out, struct error *err)
{
    const struct schema *schema = conversion->request->schema;
    const struct column *input = &schema->columns[index];
    size_t column = conversion->columns[index];
    if (input->categories)
        return read_category(conversion, column, input->categories, out, err);

    enum status status = read_number(conversion, column, out, err);
    if (status == STATUS_OK && isnan(*out) && isnan(input->mean) && !schema->is_learning)
        return REFUSE(conversion, column, err,
                      "is a missing value, and the weights hold no mean to put in its place; fill it in");
    return status;
}

static enum status refuse_new_label(struct conversion *conversion, size_t column, const char *label,
                                    struct error *err)
{
    const struct vocabulary *labels = &conversion->request->schema->labels;
    struct spelling spelling = {.typed = label};
    for (size_t i = 0; i < labels->count && i < 20; i++)
        spelling_offer(&spelling, labels->terms[i].name);
    enum status status =
        REFUSE(conversion, column, err,
               "makes %zu different labels, but the model has %zu classes; correct it, or give the "
               "model more outputs",
               labels->count + 1, conversion->request->format->outputs);
    spelling_advise(&spelling, "the others begin with", err);
    return status;
}

static enum status read_class(struct conversion *conversion, size_t column, float *out, struct error *err)
{
    const struct table *table = conversion->table;
    struct vocabulary *labels = &conversion->request->schema->labels;
    const char *spelling = csv_cell_string(&conversion->rows.csv, rows_cell(&conversion->rows, column));
    if (!*table->spec->header &&
        numeric_header_is_refuted(&table->layout, table->names.items[column], spelling))
        return REFUSE(
            conversion, column, err,
            "is its column's name too, so line %zu seems to be a sample and no header; set %s.header "
            "to false, which names the columns 0, 1 and so on, or to true",
            table->layout.header.line, table->key);

    size_t place = NAME_ABSENT;
    enum status status = find_term(conversion, column, labels, spelling, &place, err);
    if (status == STATUS_OK && place == NAME_ABSENT && labels->count >= conversion->request->format->outputs)
        return refuse_new_label(conversion, column, spelling, err);
    if (status == STATUS_OK)
        *out = (float)(place == NAME_ABSENT ? vocabulary_add(labels, spelling) : place);
    return status;
}

/* A fast path for read_input: reads a run of well-formed numbers, from the input `index` on. Returns the
 * input at which the run ends. */
static size_t read_plain_numbers(struct conversion *conversion, size_t index, float *restrict row)
{
    const struct schema *schema = conversion->request->schema;
    const size_t count = schema->missing_markers.count == 0 ? schema->column_count : 0,
                 *columns = conversion->columns;
    const bool *is_numeric = conversion->is_numeric;
    const struct cell *cells = rows_cells(&conversion->rows);
    const char mark = conversion->evidence.mark;

    size_t first = index;
    for (; index < count && is_numeric[index]; index++) {
        struct decimal number;
        const struct cell *cell = &cells[columns[index]];
        if (!decimal_parse(cell->text, cell->length, mark, &number) || fabs(number.value) > FLT_MAX)
            break;
        if (number.has_mark || number.is_grouped)
            mark_evidence_add(&conversion->evidence, &conversion->rows, columns[index], &number);
        row[index] = (float)number.value;
    }
    conversion->numbers_read += index - first;
    return index;
}

static enum status read_row(struct conversion *conversion, float *row, struct error *err)
{
    const struct schema *schema = conversion->request->schema;
    size_t label = conversion->table->label;
    enum status status = STATUS_OK;
    for (size_t i = 0;
         status == STATUS_OK && (i = read_plain_numbers(conversion, i, row)) < schema->column_count; i++)
        status = read_input(conversion, i, &row[i], err);
    if (status != STATUS_OK || label == NAME_ABSENT)
        return status;

    struct cell cell = rows_cell(&conversion->rows, label);
    bool has_classes = conversion->request->format->has_classes;
    if (value_is_missing(cell, &schema->missing_markers) &&
        !(has_classes && decimal_parse(cell.text, cell.length, '.', &(struct decimal){0})))
        return REFUSE(
            conversion, label, err, "leaves the row without a label; fill it in or delete the row%s",
            cell.length ? ", or if it is one, set data.table.missing to the markers that are not" : "");
    return (has_classes ? read_class : read_number)(conversion, label, &row[schema->column_count], err);
}

static enum status read_rows(struct conversion *conversion, char mark, struct array *out, struct error *err)
{
    array_close(out);
    mark_evidence_free(&conversion->evidence);
    mark_evidence_init(&conversion->evidence, conversion->table, mark);
    conversion->numbers_read = 0;
    conversion->met_other_mark = false;

    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    size_t width = conversion->request->schema->column_count + 1;
    float *row = memory_new(width, sizeof *row);
    rows_start(&conversion->rows, conversion->table, conversion->least_width);
    conversion->rows.csv.keeps_empty_rows = /* so that predictions stay beside their rows */
        conversion->table->label == NAME_ABSENT && schema_expects_empty_rows(conversion->request->schema);
    while (status == STATUS_OK && rows_next(&conversion->rows, err)) {
        status = read_row(conversion, row, err);
        spool_write(&spool, row, width * sizeof *row);
    }
    free(row);
    if (rows_stop(&conversion->rows) != STATUS_OK || status != STATUS_OK) {
        spool_discard(&spool);
        return STATUS_INVALID;
    }

    struct mapping floats;
    status = spool_finish(&spool, &floats, err);
    *out = array_over((struct contents){floats, floats, .is_copy = true},
                      (struct element){ELEMENT_FLOAT, .size = sizeof(float)}, width);
    return status;
}

/* If neither decimal mark fits every number, the one that got further gives the error. */
static enum status read_with_either_mark(struct conversion *conversion, struct array *out, struct error *err)
{
    struct notation trained = conversion->request->schema->notation;
    char mark = notation_first_mark(conversion->table, trained);
    enum status status = read_rows(conversion, mark, out, err);
    if (conversion->met_other_mark && !*conversion->table->spec->decimal) {
        struct error second;
        size_t reached = conversion->numbers_read;
        status = read_rows(conversion, decimal_other_mark(mark), out, &second);
        if (status != STATUS_OK && (conversion->numbers_read > reached || !conversion->met_other_mark))
            *err = second;
    }

    if (status == STATUS_OK)
        status = notation_choose_mark(conversion->table, &conversion->evidence, trained, &mark, err);
    return status == STATUS_OK && mark != conversion->evidence.mark ? read_rows(conversion, mark, out, err)
                                                                    : status;
}

static enum status match_columns(struct conversion *conversion, struct table *table, struct error *err)
{
    const struct schema *schema = conversion->request->schema;
    bool *is_taken = memory_new(table->names.count, sizeof *is_taken);
    if (table->label != NAME_ABSENT) {
        is_taken[table->label] = true;
        conversion->least_width = table->label + 1;
    }

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < schema->column_count; i++) {
        size_t *column = &conversion->columns[i];
        conversion->is_numeric[i] = !schema->columns[i].categories;
        status = table_find_column(table, schema->columns[i].name, column, err);
        if (status == STATUS_OK && is_taken[*column])
            status = error_set(err, STATUS_INVALID, "needs a column for the input %s, other than %s",
                               format_quoted(schema->columns[i].name).string,
                               *column == table->label ? "the label's" : "that of a namesake");
        if (status == STATUS_OK) {
            is_taken[*column] = true;
            conversion->least_width = size_max(conversion->least_width, *column + 1);
        }
    }
    free(is_taken);
    return status;
}

enum status table_convert(struct table *table, const struct source_request *request, struct array *out,
                          struct error *err)
{
    struct schema *schema = request->schema;
    struct conversion conversion = {table, request,
                                    .columns = memory_new(schema->column_count, sizeof(size_t)),
                                    .is_numeric = memory_new(schema->column_count, sizeof(bool))};
    enum status status = match_columns(&conversion, table, err);
    if (status == STATUS_OK)
        status = read_with_either_mark(&conversion, out, err);
    if (status == STATUS_OK && request->is_training)
        notation_learn(&schema->notation, &conversion.evidence);
    mark_evidence_free(&conversion.evidence);
    free(conversion.columns);
    free(conversion.is_numeric);
    return status;
}
