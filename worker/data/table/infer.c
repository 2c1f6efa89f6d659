#include "worker/data/table/infer.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "worker/data/table/advice.h"
#include "worker/data/table/stats.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_COUNTED_ROWS = 10, /* fewer may be 1, 2, 3 by chance */
    FEW_CATEGORIES = 12,   /* up to this many values are categories, whatever they look like */
};

struct inference {
    const struct source_request *request;
    const char *key;
    struct table_stats stats;
    enum role *roles;        /* indexed like stats.columns */
    struct strings unusable; /* the columns whose text is too varied to be categories */
    size_t left_out;
};

/* Choosing the columns */

/* Returns the role of each of the table's columns, which the caller frees. */
static enum role *read_roles(struct table *table, const struct source_request *request)
{
    enum role *roles = memory_new(table->names.count, sizeof *roles);
    for (enum role role = ROLE_IGNORED; role < ROLE_COUNT; role++) {
        struct column_list list = column_list_of(request->table, role);
        for (size_t i = 0; i < list.count; i++) {
            struct error err;
            size_t column;
            if (table_find_column(table, list.names[i], &column, &err) != STATUS_OK)
                diagnostics_add(request->diagnostics, list.key, "%s: %s", table->spec->csv, err.message);
            else if (column == table->label || (roles[column] && roles[column] != role))
                diagnostics_add(request->diagnostics, list.key, "%s is %s",
                                format_quoted(list.names[i]).string,
                                column == table->label ? "the label, and this key is for inputs"
                                                       : "in another of data.table's lists too");
            else
                roles[column] = role;
        }
    }
    return roles;
}

/* Data frames save their index with no name, and give it this one when they read it back. */
static enum status choose_columns(struct inference *inference, struct table *table, struct error *err)
{
    enum status status = STATUS_OK;
    if (table->label != NAME_ABSENT)
        inference->request->schema->label = string_copy(table->names.items[table->label]);
    enum role *roles = inference->roles = read_roles(table, inference->request);
    for (size_t i = 0; status == STATUS_OK && i < table->names.count; i++) {
        const char *name = table->names.items[i];
        bool is_index = !*name || (strcmp(name, "Unnamed: 0") == 0 && !roles[i]);
        if (!*name && i > table->layout.header.indent && !inference->left_out++)
            text_printf(&inference->request->schema->left_out, "; column %zu has no name, so it is left out",
                        i + 1);
        if (i == table->label || is_index || roles[i] == ROLE_IGNORED)
            continue;
        status = table_find_column(table, name, &(size_t){0}, err);
        roles[inference->stats.column_count] = roles[i];
        stats_add_column(&inference->stats, string_copy(name));
    }
    return status;
}

static void collect_stats(struct inference *inference, const SourceSpec *spec, const char *key)
{
    const struct source_request *request = inference->request;
    bool is_first = !inference->roles;
    struct error err;
    struct table later, *table = is_first ? request->first_table : &later;
    enum status status = table_open(table, spec, key, request->schema, &err);
    if (status == STATUS_OK) {
        status = is_first ? choose_columns(inference, table, &err) : STATUS_OK;
        if (status == STATUS_OK)
            status = stats_read(&inference->stats, table, &request->schema->missing_markers, &err);
        if (status != STATUS_OK)
            error_prefix(&err, "%s", spec->csv);
    }
    if (status != STATUS_OK)
        job_source_report(request->diagnostics, key, "csv", &err);
    if (!is_first || status != STATUS_OK)
        table_close(table);
}

/* Deciding each column's role */

static bool is_named_as_an_id(const char *name)
{
    static const char *const words =
        "@(?(*[ ._-])@(id|idx|uuid|key|no|nr)?(.)|index|level_0|unnamed: *|...+([0-9])|#|"
        "?(row|line|record|sample|obs)?([ ._-])?(id|index|num|number)|row?([ ._])name?(s))";
    return fnmatch(words, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0 ||
           fnmatch("*@([a-z]Id|ID)", name, FNM_EXTMATCH) == 0; /* as PassengerId and CUSTID */
}

static bool is_row_number(struct column_stats *column)
{
    if (column->numbers >= MIN_COUNTED_ROWS && stats_counts_rows(column))
        return true;
    return !column->has_fraction && !column->has_missing && column->hash_count > 1 &&
           is_named_as_an_id(column->name) && stats_count_distinct(column) == column->hash_count;
}

static void leave_out(struct inference *inference, const struct column_stats *column, const char *why)
{
    enum { MAX_NAMED = 8 };
    if (++inference->left_out <= MAX_NAMED)
        text_printf(&inference->request->schema->left_out,
                    "; %s %s, so it is left out unless data.table.numeric names it",
                    format_quoted(column->name).string, why);
}

static void refuse_mixture(const struct inference *inference, struct column_stats *column)
{
    struct text advice = {0};
    advise_on_stray_text(inference->request->table, column->first_text, column->name,
                         !column->has_fraction && stats_count_distinct(column) <= FEW_CATEGORIES, &advice);
    diagnostics_add(inference->request->diagnostics, inference->key, "%s; %s", column->first_text_place,
                    advice.data);
    text_free(&advice);
}

/* Names, dates and prices with a currency sign would each make a category of one row. */
static bool is_too_varied(struct column_stats *column)
{
    size_t distinct = stats_count_distinct(column);
    return distinct > FEW_CATEGORIES && (2 * distinct > column->hash_count || !column->has_word);
}

/* Whether it is a column of numbers that has text too, and not one of text that has a few numbers. */
static bool is_numeric_with_text(struct column_stats *column)
{
    return column->texts > 0 && column->numbers > 0 &&
           (column->numbers >= column->texts || column->has_fraction ||
            (stats_count_distinct(column) > FEW_CATEGORIES && !is_too_varied(column)));
}

static void refuse_unusable(const struct inference *inference, const struct column_stats *first)
{
    struct text advice = {0};
    advise_column_list(column_list_of(inference->request->table, ROLE_IGNORED), inference->unusable.items,
                       inference->unusable.count, &advice);
    diagnostics_add(
        inference->request->diagnostics, inference->key,
        "%s, and its column is too varied to be categories; write plain numbers there, or leave such "
        "columns out with %s, or name them in data.table.categorical",
        first->first_text_place, advice.data);
    text_free(&advice);
}

static void decide_for_training(struct inference *inference)
{
    struct schema *schema = inference->request->schema;
    const struct table_stats *stats = &inference->stats;
    const struct column_stats *first_unusable = NULL;
    for (size_t i = 0; i < stats->column_count; i++) {
        struct column_stats *column = &stats->columns[i];
        if (inference->roles[i] || !stats->has_rows) {
            schema_add_column(schema, column->name, inference->roles[i] == ROLE_CATEGORICAL);
        } else if (column->numbers + column->texts == 0) {
            leave_out(inference, column, "has no values");
        } else if (stats->column_count > 1 && is_row_number(column)) {
            leave_out(inference, column, "numbers the rows");
        } else if (is_numeric_with_text(column)) {
            refuse_mixture(inference, column);
        } else if (column->texts > 0 && is_too_varied(column)) {
            strings_add(&inference->unusable, string_copy(column->name));
            first_unusable = first_unusable ? first_unusable : column;
        } else {
            schema_add_column(schema, column->name, column->texts > 0);
        }
    }
    if (first_unusable)
        refuse_unusable(inference, first_unusable);
    schema->is_learning = true;
}

static void decide_by_position(struct inference *inference)
{
    const struct table_stats *stats = &inference->stats;
    inference->request->schema->is_by_position = true;
    bool has_too_many = stats->column_count > inference->request->format->inputs;
    for (size_t i = 0; i < stats->column_count; i++) {
        if (has_too_many && !inference->roles[i] && is_row_number(&stats->columns[i]))
            leave_out(inference, &stats->columns[i], "numbers the rows");
        else
            schema_add_column(inference->request->schema, stats->columns[i].name, false);
    }
    if (inference->request->table->n_categorical > 0)
        diagnostics_add(inference->request->diagnostics, "data.table.categorical",
                        "needs a model that is trained on a table, which decides the categories");
}

void schema_infer(SourceSpec *const *specs, size_t count, const char *key,
                  const struct source_request *request)
{
    struct inference inference = {request, key, .roles = NULL};
    size_t earlier_diagnostics = request->diagnostics->count;
    for (size_t i = 0; i < count && request->diagnostics->count == earlier_diagnostics; i++) {
        char *inner = job_source_key(key, i, count);
        if (*specs[i]->csv)
            collect_stats(&inference, specs[i], inner);
        free(inner);
    }

    if (request->diagnostics->count == earlier_diagnostics)
        (request->is_training ? decide_for_training : decide_by_position)(&inference);
    if (request->diagnostics->count == earlier_diagnostics && request->schema->column_count == 0)
        diagnostics_add(
            request->diagnostics, key,
            "has no column for inputs, beside the label%s; the delimiter is a comma, a semicolon, a tab, "
            "| or spaces",
            text_string(&request->schema->left_out));
    strings_free(&inference.unusable);
    free(inference.roles);
    stats_free(&inference.stats);
}

/* Checking a schema that is given */

static enum role role_in(const struct schema *schema, const struct name_index *index, const char *name)
{
    char *folded = name_fold(name);
    size_t place = name_index_find(index, folded);
    free(folded);
    return place == NAME_REPEATED              ? ROLE_UNSTATED
           : place == NAME_ABSENT              ? ROLE_IGNORED
           : schema->columns[place].categories ? ROLE_CATEGORICAL
                                               : ROLE_NUMERIC;
}

void schema_check_settings(const struct source_request *request)
{
    static const char *const uses[ROLE_COUNT] = {[ROLE_IGNORED] = "without it",
                                                 [ROLE_NUMERIC] = "on it as numbers",
                                                 [ROLE_CATEGORICAL] = "on it as categories"};
    const struct schema *schema = request->schema;
    struct name_index index = {0};
    for (size_t i = 0; i < schema->column_count; i++) {
        char *folded = name_fold(schema->columns[i].name);
        name_index_add(&index, folded, i);
        free(folded);
    }

    for (enum role role = ROLE_IGNORED; role < ROLE_COUNT; role++) {
        struct column_list list = column_list_of(request->table, role);
        for (size_t i = 0; i < list.count; i++) {
            enum role trained = role_in(schema, &index, list.names[i]);
            if (trained && trained != role)
                diagnostics_add(request->diagnostics, list.key, "names %s, but the weights were trained %s",
                                format_quoted(list.names[i]).string, uses[trained]);
        }
    }
    name_index_free(&index);
}
