/* The different values of a column of categories or of labels, each with its number for the model. */
#pragma once

#include "worker/data/table/names.h"

struct term {
    char *name, *first_spelling;
    double number; /* NaN unless the name is one */
    int32_t index; /* its class, or its input among the column's; -1 until it is frozen */
};

/* A zeroed one is empty. */
struct vocabulary {
    struct term *terms; /* in the order that they were met */
    size_t count, frozen;
    struct name_index spellings, folded;
};

/* The next three return a position in `terms`. The first two return NAME_ABSENT if there is none. */

/* The term that the spelling certainly means: 1.0 is 1, and an accent may be composed or not. */
size_t vocabulary_find(struct vocabulary *vocabulary, const char *spelling);

/* The one term that the spelling may mean, since they differ only as Cat and cat do, or 1.1 and 1.10. */
size_t vocabulary_find_similar(const struct vocabulary *vocabulary, const char *spelling);

size_t vocabulary_add(struct vocabulary *vocabulary, const char *spelling);

/* From now on vocabulary_find gives `place` for it. */
void vocabulary_add_spelling(struct vocabulary *vocabulary, const char *spelling, size_t place);

/* Gives each new term an index, which then never changes. If all terms are whole numbers below `classes`,
 * each is itself. Otherwise the new ones take the free indices in their sorted order. */
void vocabulary_freeze(struct vocabulary *vocabulary, size_t classes);

/* NULL if no term has that index. */
const char *vocabulary_name(const struct vocabulary *vocabulary, int32_t index);

/* Differs if the terms or their order do. */
uint64_t vocabulary_digest(const struct vocabulary *vocabulary, uint64_t seed);

void vocabulary_free(struct vocabulary *vocabulary);
