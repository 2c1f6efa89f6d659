/* Tables as sources. Each is read once into rows of floats, which are encoded as samples are taken. */
#include "base/memory.h"
#include "rpc/job/job.h"
#include "worker/data/source.h"
#include "worker/data/table/convert.h"
#include "worker/data/table/infer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

struct table_source {
    struct source source;
    struct array rows;
    const struct schema *schema;
    bool has_labels; /* and not values, or no target */
    uint64_t term_digest;
};

static const float *row_at(const struct array *rows, size_t index)
{
    return (const float *)(const void *)rows->data + index * rows->columns;
}

static enum status read_sample(const struct source *source, size_t index, void *inputs, void *target,
                               struct error *err)
{
    (void)err;
    const struct table_source *table = (const struct table_source *)source;
    const float *row = row_at(&table->rows, index), *last = row + table->schema->column_count;
    schema_encode(table->schema, row, inputs);
    memcpy(target, table->has_labels ? (const void *)&table->schema->labels.terms[(size_t)*last].index : last,
           sizeof *last);
    return STATUS_OK;
}

static void prefetch_sample(const struct source *source, size_t index)
{
    array_prefetch_row(&((const struct table_source *)source)->rows, index);
}

static uint64_t digest_table(const struct source *source, enum digest_part part)
{
    const struct table_source *table = (const struct table_source *)source;
    return array_digest(&table->rows, part, table->term_digest);
}

static void close_table(struct source *source)
{
    array_close(&((struct table_source *)source)->rows);
    free(source);
}

static uint64_t digest_terms(const struct schema *schema)
{
    uint64_t digest = vocabulary_digest(&schema->labels, 0);
    for (size_t i = 0; i < schema->column_count; i++)
        if (schema->columns[i].categories)
            digest = vocabulary_digest(schema->columns[i].categories, digest);
    return digest;
}

static void learn_means(const struct array *rows, struct schema *schema)
{
    double *sums = memory_new(schema->column_count, sizeof *sums); /* close together, for the cache */
    for (size_t i = 0; i < schema->column_count; i++) {
        sums[i] = schema->columns[i].sum;
        schema->columns[i].count += rows->rows;
    }

    for (size_t row = 0; row < rows->rows; row++) {
        const float *values = row_at(rows, row);
        for (size_t i = 0; i < schema->column_count; i++) {
            if (isnan(values[i])) {
                schema->columns[i].has_missing = true;
                schema->columns[i].count--;
            } else {
                sums[i] += values[i];
            }
        }
    }

    for (size_t i = 0; i < schema->column_count; i++)
        schema->columns[i].sum = sums[i];
    free(sums);
}

/* Whether each number in the last row is the sum of its column, as in a spreadsheet's row of totals. To rule
 * out chance, at least one total must exceed every value in its column, or two if the table is short. */
static bool ends_in_totals(const struct array *rows, const struct schema *schema, bool has_values)
{
    size_t outstanding = 0;
    for (size_t i = 0; rows->rows > 3 && i < schema->column_count + has_values; i++) {
        double last = row_at(rows, rows->rows - 1)[i], sum = 0, greatest = 0;
        if (isnan(last) || (i < schema->column_count && schema->columns[i].categories))
            continue;
        for (size_t row = 0; row + 1 < rows->rows; row++) {
            double value = row_at(rows, row)[i];
            sum += isnan(value) ? 0 : value;
            greatest = fabs(value) > greatest ? fabs(value) : greatest;
        }
        if (fabs(last - sum) > 1e-3 * fmax(fabs(sum), greatest))
            return false;
        outstanding += fabs(last) > greatest;
    }
    return outstanding >= (rows->rows < 10 ? 2U : 1U);
}

static enum status read_table(struct table *table, const struct source_request *request, struct array *out,
                              struct error *err)
{
    const struct sample_format *format = request->format;
    bool has_target = table->label != NAME_ABSENT;
    if (has_target && !format->has_classes && format->outputs != 1)
        return error_set(err, STATUS_INVALID, "the label is one value, but the model has %zu outputs",
                         format->outputs);

    enum status status = table_convert(table, request, out, err);
    if (status == STATUS_OK && ends_in_totals(out, request->schema, has_target && !format->has_classes))
        return error_set(
            err, STATUS_INVALID,
            "its last row has the totals of the others; delete it, or move it up if it is a sample");
    if (status == STATUS_OK && request->schema->is_learning)
        learn_means(out, request->schema);
    return status;
}

/* Whether everything that decides the schema was read without error. Otherwise the cells cannot be
 * interpreted. */
static bool is_schema_known(const struct source_request *request)
{
    return request->format && !diagnostics_cover(request->diagnostics, "model.weights") &&
           !diagnostics_cover(request->diagnostics, "data.table") &&
           !diagnostics_cover(request->diagnostics, "data.train");
}

static enum status take_table(struct table *out, const SourceSpec *spec, const char *key,
                              const struct source_request *request, struct error *err)
{
    if (!request->first_table || request->first_table->spec != spec)
        return table_open(out, spec, key, request->schema, err);
    *out = *request->first_table;
    out->key = key;
    *request->first_table = (struct table){0};
    return STATUS_OK;
}

struct source *source_open_table(const SourceSpec *spec, const char *key,
                                 const struct source_request *request)
{
    struct error err;
    struct table table;
    struct array rows = {0};
    bool is_readable = is_schema_known(request) && request->schema->column_count > 0;
    enum status status = take_table(&table, spec, key, request, &err);
    if (status == STATUS_OK && is_readable &&
        (status = read_table(&table, request, &rows, &err)) != STATUS_OK)
        error_prefix(&err, "%s", spec->csv);
    table_close(&table);

    if (status != STATUS_OK || !is_readable) {
        if (status != STATUS_OK)
            job_source_report(request->diagnostics, key, "csv", &err);
        diagnostics_suppress(request->diagnostics, key);
        array_close(&rows);
        return NULL;
    }

    struct table_source *source = memory_new(1, sizeof *source);
    *source = (struct table_source){{rows.rows, read_sample, prefetch_sample, digest_table, close_table},
                                    rows,
                                    request->schema,
                                    .has_labels = request->format->has_classes && *spec->label,
                                    .term_digest = digest_terms(request->schema)};
    return &source->source;
}

void tables_prepare(SourceSpec *const *specs, size_t count, const char *key, struct source_request *request)
{
    struct schema *schema = request->schema;
    if (!job_first_table(specs, count) || !is_schema_known(request) ||
        diagnostics_cover(request->diagnostics, key) || request->format->is_sequence)
        return;

    if (request->table->n_missing > 0)
        strings_free(&schema->missing_markers);
    for (size_t i = 0; i < request->table->n_missing; i++)
        strings_add(&schema->missing_markers, string_copy(request->table->missing[i]));

    if (schema->column_count > 0) {
        schema_check_settings(request);
    } else {
        request->first_table = memory_new(1, sizeof *request->first_table);
        schema_infer(specs, count, key, request);
    }
}

void tables_finish(SourceSpec *const *specs, size_t count, const char *key, struct source_request *request)
{
    if (request->first_table)
        table_close(request->first_table);
    free(request->first_table);

    struct schema *schema = request->schema;
    const SourceSpec *first = job_first_table(specs, count);
    if (!first || !is_schema_known(request) || diagnostics_cover(request->diagnostics, key))
        return;

    schema_freeze(schema, request->format->outputs);
    if (schema_inputs(schema) == request->format->inputs)
        return;

    struct text description = {0};
    schema_describe(schema, &description);
    diagnostics_add(request->diagnostics, key,
                    "%s: the model has %zu inputs, but %s; change the model, or data.table", first->csv,
                    request->format->inputs, description.data);
    text_free(&description);
}
