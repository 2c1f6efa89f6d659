/* Tells which decimal mark a table has. Most numbers show it, but 1.250 may be one or a thousand. */
#pragma once

#include "worker/data/table/decimal.h"
#include "worker/data/table/rows.h"

#include <math.h>

/* What the numbers of one column have shown, when read with one mark. */
struct column_evidence {
    bool has_fraction, is_surely_grouped;
};

struct mark_evidence {
    char mark;
    bool is_sure, has_fraction;
    struct cell_place
        ambiguous[2]; /* the first that is read as a fraction, and the first read as thousands */
    struct column_evidence *columns; /* indexed like the table's columns */
    size_t column_count;

    /* For each column, the first cell that is taken for thousands and would be a fraction otherwise. These
     * are in an array of their own, so that a wide table's columns fit the cache. */
    struct cell_place *lone_groups;
};

/* The mark to try first: the source's, or else a likely one. `trained` is what earlier tables had. */
char notation_first_mark(const struct table *table, struct notation trained);

void mark_evidence_init(struct mark_evidence *evidence, const struct table *table, char mark);
void mark_evidence_free(struct mark_evidence *evidence);
void mark_evidence_add_ambiguous(struct mark_evidence *evidence, const struct rows *rows, size_t column,
                                 bool is_grouped);

static inline void mark_evidence_add(struct mark_evidence *evidence, const struct rows *rows, size_t column,
                                     const struct decimal *number)
{
    struct column_evidence *own = &evidence->columns[column];
    if (number->is_ambiguous) {
        mark_evidence_add_ambiguous(evidence, rows, column, number->is_grouped);
    } else if (number->is_grouped || number->has_mark) {
        evidence->is_sure = true;
        own->is_surely_grouped |= number->is_grouped;
    }
    own->has_fraction |= number->has_mark;
    if (!evidence->has_fraction && number->has_mark)
        evidence->has_fraction = number->value != floor(number->value);
}

/* After a table has been read with the evidence's mark: the right mark, or an error if nothing shows which is
 * right. */
enum status notation_choose_mark(const struct table *table, const struct mark_evidence *evidence,
                                 struct notation trained, char *mark, struct error *err);

/* Adds what a training table has shown, once its mark is known to be right. */
void notation_learn(struct notation *trained, const struct mark_evidence *evidence);
