#include "worker/data/table/notation.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

char notation_first_mark(const struct table *table, struct notation trained)
{
    if (*table->spec->decimal)
        return strcmp(table->spec->decimal, "comma") == 0 ? ',' : '.';
    return (char)(trained.mark ? trained.mark : table->layout.delimiter == ';' ? ',' : '.');
}

void mark_evidence_init(struct mark_evidence *evidence, const struct table *table, char mark)
{
    *evidence = (struct mark_evidence){mark, .column_count = table->names.count};
    evidence->columns = memory_new(evidence->column_count, sizeof *evidence->columns);
    evidence->lone_groups = memory_new(evidence->column_count, sizeof *evidence->lone_groups);
}

void mark_evidence_free(struct mark_evidence *evidence)
{
    free(evidence->columns);
    free(evidence->lone_groups);
}

void mark_evidence_add_ambiguous(struct mark_evidence *evidence, const struct rows *rows, size_t column,
                                 bool is_grouped)
{
    if (!evidence->ambiguous[is_grouped].line)
        evidence->ambiguous[is_grouped] = rows_place(rows, column);
    if (is_grouped && !evidence->lone_groups[column].line)
        evidence->lone_groups[column] = rows_place(rows, column);
}

/* For a table in which every dot and comma is ambiguous. Returns 0 if nothing shows the mark. Tables
 * delimited by commas or spaces have decimal points, and spreadsheets take semicolons where the comma is the
 * decimal mark. */
static char likely_mark(char delimiter, struct notation trained, bool has_dot, bool has_comma)
{
    char usual = (char)(delimiter == ',' || delimiter == CSV_SPACES ? '.'
                        : delimiter == ';' && has_comma             ? ','
                                                                    : 0);
    struct notation likely = trained.mark ? trained : (struct notation){.mark = usual};
    bool has_other = likely.mark == '.' ? has_comma : has_dot;
    return (char)((usual && usual != likely.mark) || (has_other && !likely.is_grouped) ? 0 : likely.mark);
}

/* A program that groups thousands writes the same number of decimals in each cell. So 1,250 among 3.5 and
 * 0.75 is more likely a typo than a thousand. */
static const struct cell_place *find_likely_typo(const struct mark_evidence *evidence)
{
    for (size_t i = 0; i < evidence->column_count; i++) {
        const struct column_evidence *column = &evidence->columns[i];
        if (evidence->lone_groups[i].line && column->has_fraction && !column->is_surely_grouped)
            return &evidence->lone_groups[i];
    }
    return NULL;
}

enum status notation_choose_mark(const struct table *table, const struct mark_evidence *evidence,
                                 struct notation trained, char *mark, struct error *err)
{
    const struct cell_place *fraction = &evidence->ambiguous[false], *group = &evidence->ambiguous[true];
    *mark = evidence->mark;
    if (*table->spec->decimal || (!fraction->line && !group->line))
        return STATUS_OK;

    const struct cell_place *ambiguous = group->line ? group : fraction;
    if (evidence->is_sure) {
        ambiguous = trained.is_grouped && trained.mark == *mark ? NULL : find_likely_typo(evidence);
    } else {
        const struct cell_place *dot = *mark == '.' ? fraction : group,
                                *comma = *mark == '.' ? group : fraction;
        *mark = likely_mark(table->layout.delimiter, trained, dot->line > 0, comma->line > 0);
        ambiguous = *mark ? NULL : ambiguous;
    }
    return ambiguous
               ? table_refuse_cell(table, *ambiguous, err,
                                   "could be a fraction or a number of thousands; set %s.decimal to point or "
                                   "comma, whichever is the decimal mark",
                                   table->key)
               : STATUS_OK;
}

void notation_learn(struct notation *trained, const struct mark_evidence *evidence)
{
    bool is_grouped = evidence->ambiguous[true].line > 0;
    for (size_t i = 0; i < evidence->column_count; i++)
        is_grouped |= evidence->columns[i].is_surely_grouped;

    if (trained->is_mixed || !(evidence->has_fraction || is_grouped))
        return;
    *trained = trained->mark && trained->mark != evidence->mark
                   ? (struct notation){.is_mixed = true}
                   : (struct notation){evidence->mark, .is_grouped = trained->is_grouped || is_grouped};
}
