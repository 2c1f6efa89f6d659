/* A table, read once into rows of floats. The last of each is its target, or the place of its label in the
 * schema. */
#include "base/memory.h"
#include "base/spool.h"
#include "worker/data/array.h"
#include "worker/data/decimal.h"
#include "worker/data/decoder.h"
#include "worker/data/source.h"
#include "worker/data/table.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct table_source {
    struct source source;
    struct array rows;
    const struct schema *schema; /* NULL unless the rows end in labels */
    uint64_t label_digest;
};

static enum status read_sample(const struct source *source, size_t index, void *inputs, void *target,
                               struct error *err)
{
    (void)err;
    const struct table_source *table = (const struct table_source *)source;
    size_t width = table->rows.columns - 1;
    const float *row = (const float *)(const void *)table->rows.data + index * table->rows.columns;
    memcpy(inputs, row, width * sizeof *row);
    memcpy(target,
           table->schema ? (const void *)&table->schema->labels[(size_t)row[width]].class : row + width,
           sizeof *row);
    return STATUS_OK;
}

static void prefetch_sample(const struct source *source, size_t index)
{
    array_prefetch_row(&((const struct table_source *)source)->rows, index);
}

static uint64_t digest_table(const struct source *source, enum digest_part part)
{
    const struct table_source *table = (const struct table_source *)source;
    return array_digest(&table->rows, part, table->label_digest);
}

static void close_table(struct source *source)
{
    array_close(&((struct table_source *)source)->rows);
    free(source);
}

/* One try at the rows, in one notation. */
struct attempt {
    const struct table *table;
    const struct source_request *request;
    struct notation notation;
    struct csv csv;

    size_t cells_read;
    bool met_other_notation; /* it failed on a cell that is not a number to it */
    bool is_sure;            /* some comma could not be one between thousands */
    struct error doubt;      /* about the first that could */
};

#define REFUSE_CELL(attempt, column, err, format, ...) \
    error_set(err, STATUS_INVALID, "line %zu, column %zu (%s): " format, (attempt)->csv.line, (column) + 1, \
              (attempt)->table->names.items[column], __VA_ARGS__)

static enum status read_number(struct attempt *attempt, size_t column, float *out, struct error *err)
{
    const char *cell = csv_cell(&attempt->csv, column);
    double value, grouped;
    if (!*cell)
        return REFUSE_CELL(attempt, column, err, "%s", "the cell is empty");
    if (!decimal_parse(cell, attempt->notation, &value)) {
        attempt->met_other_notation = true;
        return REFUSE_CELL(attempt, column, err, "%s is not a number%s", phrase_quoted(cell).string,
                           strpbrk(cell, ".,") ? " written as the others are" : "");
    }
    if (fabs(value) > FLT_MAX)
        return REFUSE_CELL(attempt, column, err, "%s is beyond single precision", phrase_quoted(cell).string);

    if (!attempt->is_sure && strchr(cell, ',')) {
        attempt->is_sure = !decimal_parse(cell, (struct notation){'.', true}, &grouped);
        if (!attempt->doubt.message[0])
            (void)REFUSE_CELL(attempt, column, &attempt->doubt,
                              "nothing tells whether the comma in %s is a decimal one; "
                              "save the table without thousands separators, and with decimal points",
                              phrase_quoted(cell).string);
    }
    attempt->cells_read++;
    *out = (float)value;
    return STATUS_OK;
}

/* 1, 1.0 and 1,0 are one label. */
static enum status read_label(struct attempt *attempt, size_t column, float *out, struct error *err)
{
    const char *cell = csv_cell(&attempt->csv, column);
    if (!*cell)
        return REFUSE_CELL(attempt, column, err, "%s", "the cell is empty");

    double number;
    bool is_number = decimal_parse(cell, (struct notation){strchr(cell, ',') ? ',' : '.', false}, &number);
    struct schema *schema = attempt->request->schema;
    size_t classes = attempt->request->format->outputs;
    size_t place =
        schema_meet(schema, is_number ? phrase_number(number + 0).string : cell, is_number ? number : NAN);
    *out = (float)place;
    if (place >= classes)
        return REFUSE_CELL(attempt, column, err,
                           "%s makes %zu different labels, but the model has %zu classes",
                           phrase_quoted(cell).string, place + 1, classes);
    return STATUS_OK;
}

static enum status read_row(struct attempt *attempt, float *row, struct error *err)
{
    const struct table *table = attempt->table;
    const struct sample_format *format = attempt->request->format;
    if (attempt->csv.count > table->names.count)
        return error_set(err, STATUS_INVALID,
                         "line %zu, column %zu: the header on line %zu has only %zu columns",
                         attempt->csv.line, attempt->csv.count, table->header_line, table->names.count);

    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < format->inputs; i++)
        status = read_number(attempt, table->inputs[i], &row[i], err);
    if (status != STATUS_OK || table->label == SIZE_MAX)
        return status;
    return (format->has_classes ? read_label : read_number)(attempt, table->label, &row[format->inputs], err);
}

static enum status try_notation(struct attempt *attempt, struct array *out, struct error *err)
{
    struct spool spool;
    enum status status = spool_open(&spool, err);
    if (status != STATUS_OK)
        return status;

    size_t width = attempt->request->format->inputs + 1;
    float *row = memory_new(width, sizeof *row);
    table_start(attempt->table, &attempt->csv);
    while (status == STATUS_OK && csv_next(&attempt->csv)) {
        status = read_row(attempt, row, err);
        spool_write(&spool, row, width * sizeof *row);
    }
    csv_stop(&attempt->csv);
    free(row);

    if (status == STATUS_OK && !attempt->is_sure && attempt->doubt.message[0])
        status = error_set(err, STATUS_INVALID, "%s", attempt->doubt.message);
    if (status != STATUS_OK) {
        spool_discard(&spool);
        return status;
    }

    struct mapping floats;
    status = spool_finish(&spool, &floats, err);
    *out = array_over(floats, (struct element){ELEMENT_FLOAT, .size = sizeof(float)}, width);
    return status;
}

/* The first notation that fits every cell is the table's. If none does, the one that got furthest names the
 * fault. */
static enum status read_rows(const struct table *table, const struct source_request *request,
                             struct array *out, struct error *err)
{
    static const struct notation notations[] = {{'.', false}, {',', false}, {'.', true}, {',', true}};
    size_t furthest = 0;
    for (size_t i = 0; i < COUNT_OF(notations); i++) {
        struct error fault;
        struct attempt attempt = {table, request, notations[i],
                                  .is_sure = table->delimiter == ';' || notations[i].is_grouped};
        enum status status = try_notation(&attempt, out, &fault);
        if (status != STATUS_OK && (i == 0 || attempt.cells_read > furthest || !attempt.met_other_notation)) {
            furthest = attempt.cells_read;
            *err = fault;
        }
        if (!attempt.met_other_notation)
            return status;
    }
    return STATUS_INVALID;
}

static enum status check_fit(const struct table *table, const struct source_request *request,
                             struct error *err)
{
    const struct strings *columns = &request->schema->columns;
    const struct sample_format *format = request->format;
    if (table->label != SIZE_MAX && !format->has_classes && format->outputs != 1)
        return error_set(err, STATUS_INVALID, "the label is one value, but the model has %zu outputs",
                         format->outputs);
    if (columns->count != format->inputs)
        return error_set(
            err, STATUS_INVALID, "has %zu columns of inputs, from %s to %s, but the model has %zu inputs",
            columns->count, phrase_quoted(columns->count ? columns->items[0] : "").string,
            phrase_quoted(columns->count ? columns->items[columns->count - 1] : "").string, format->inputs);
    return STATUS_OK;
}

static enum status read_table(const SourceSpec *spec, const struct source_request *request, struct array *out,
                              struct error *err)
{
    struct decoded file;
    enum status status = decode_file(spec->csv, &file, err);
    if (status != STATUS_OK)
        return status;

    struct table table;
    status = table_find(file.text, spec->label, request->schema, &table, err);
    if (status == STATUS_OK && request->format)
        status = check_fit(&table, request, err);
    if (status == STATUS_OK && request->format)
        status = read_rows(&table, request, out, err);
    table_free(&table);
    file_unmap(&file.owned);
    return status == STATUS_OK ? status : error_wrap(err, status, "%s", spec->csv);
}

struct source *source_open_table(const SourceSpec *spec, const char *key,
                                 const struct source_request *request)
{
    struct error err;
    struct array rows = {0};
    if (read_table(spec, request, &rows, &err) != STATUS_OK) {
        source_blame(request, key, "csv", &err);
        return NULL;
    }
    if (!request->format)
        return NULL;

    struct table_source *table = memory_new(1, sizeof *table);
    *table = (struct table_source){{rows.rows, read_sample, prefetch_sample, digest_table, close_table},
                                   rows,
                                   .schema =
                                       request->format->has_classes && *spec->label ? request->schema : NULL};
    for (const struct label *label = request->schema->labels;
         label && label < request->schema->labels + request->schema->label_count; label++)
        table->label_digest = XXH3_64bits_withSeed(label->name, strlen(label->name), table->label_digest);
    return &table->source;
}
