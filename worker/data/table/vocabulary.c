#include "worker/data/table/vocabulary.h"

#include "base/memory.h"
#include "base/text.h"
#include "worker/data/table/decimal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A name keeps its digits, so 007 stays 007. Only what a program's way of writing numbers added is dropped: a
 * decimal comma, and the .0 of a whole number. */
static struct term term_of(const char *spelling)
{
    struct term term = {name_normalize(spelling), .number = NAN, .index = -1};
    char *comma = strchr(term.name, ',');
    struct decimal decimal;
    if (!decimal_parse(term.name, strlen(term.name), comma ? ',' : '.', &decimal) || decimal.is_grouped)
        return term;

    term.number = decimal.value + 0; /* which makes -0 into 0 */
    if (decimal.has_mark && !decimal.is_ambiguous && term.number == floor(term.number)) {
        free(term.name);
        term.name = string_copy(format_number(term.number).string);
    } else if (comma && !decimal.is_ambiguous) {
        *comma = '.';
    }
    return term;
}

/* The caller frees it. */
static char *folded_name(const struct term *term)
{
    return isnan(term->number) ? name_fold(term->name) : string_copy(format_number(term->number).string);
}

size_t vocabulary_find(struct vocabulary *vocabulary, const char *spelling)
{
    size_t place = name_index_find(&vocabulary->spellings, spelling);
    if (place != NAME_ABSENT)
        return place;

    struct term term = term_of(spelling);
    place = name_index_find(&vocabulary->spellings, term.name);
    free(term.name);
    if (place != NAME_ABSENT)
        vocabulary_add_spelling(vocabulary, spelling, place);
    return place;
}

size_t vocabulary_find_similar(const struct vocabulary *vocabulary, const char *spelling)
{
    struct term term = term_of(spelling);
    char *folded = folded_name(&term);
    size_t place = name_index_find(&vocabulary->folded, folded);
    free(folded);
    free(term.name);
    return place == NAME_REPEATED ? NAME_ABSENT : place;
}

void vocabulary_add_spelling(struct vocabulary *vocabulary, const char *spelling, size_t place)
{
    if (name_index_find(&vocabulary->spellings, spelling) == NAME_ABSENT)
        name_index_add(&vocabulary->spellings, spelling, place);
}

size_t vocabulary_add(struct vocabulary *vocabulary, const char *spelling)
{
    size_t place = vocabulary->count;
    struct term term = term_of(spelling);
    term.first_spelling = string_copy(spelling);
    *APPEND(vocabulary->terms, vocabulary->count) = term;
    vocabulary_add_spelling(vocabulary, term.name, place);

    char *folded = folded_name(&term);
    name_index_add(&vocabulary->folded, folded, place);
    free(folded);
    return place;
}

/* Numbers come first, by their values. */
static int compare_terms(const void *a, const void *b)
{
    const struct term *left = *(struct term *const *)a, *right = *(struct term *const *)b;
    if (!isnan(left->number) != !isnan(right->number))
        return isnan(left->number) ? 1 : -1;
    int by_value = (left->number > right->number) - (left->number < right->number);
    return by_value ? by_value : strcmp(left->name, right->name);
}

static bool are_class_numbers(const struct vocabulary *vocabulary, size_t classes)
{
    bool *is_taken = memory_new(classes, sizeof *is_taken), are_classes = true;
    for (size_t i = 0; are_classes && i < vocabulary->count; i++) {
        double number = vocabulary->terms[i].number;
        are_classes = number >= 0 && number < (double)classes && number == floor(number) &&
                      !is_taken[(size_t)number] &&
                      (i >= vocabulary->frozen || number == vocabulary->terms[i].index);
        if (are_classes)
            is_taken[(size_t)number] = true;
    }
    free(is_taken);
    return are_classes;
}

void vocabulary_freeze(struct vocabulary *vocabulary, size_t classes)
{
    size_t count = vocabulary->count - vocabulary->frozen;
    if (count == 0)
        return;

    bool *is_taken = memory_new(classes + vocabulary->count, sizeof *is_taken);
    for (size_t i = 0; i < vocabulary->frozen; i++)
        is_taken[vocabulary->terms[i].index] = true;
    struct term **fresh = memory_new(count, sizeof(struct term *));
    for (size_t i = 0; i < count; i++)
        fresh[i] = &vocabulary->terms[vocabulary->frozen + i];
    qsort(fresh, count, sizeof(struct term *), compare_terms);

    bool are_classes = are_class_numbers(vocabulary, classes);
    int32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        while (is_taken[next])
            next++;
        fresh[i]->index = are_classes ? (int32_t)fresh[i]->number : next++;
    }
    vocabulary->frozen = vocabulary->count;
    free(fresh);
    free(is_taken);
}

const char *vocabulary_name(const struct vocabulary *vocabulary, int32_t index)
{
    for (size_t i = 0; i < vocabulary->frozen; i++)
        if (vocabulary->terms[i].index == index)
            return vocabulary->terms[i].name;
    return NULL;
}

/* Checkpoints hold this, so it stays as their first version has it. */
uint64_t vocabulary_digest(const struct vocabulary *vocabulary, uint64_t seed)
{
    for (size_t i = 0; i < vocabulary->count; i++) {
        const struct term *term = &vocabulary->terms[i];
        struct short_string number = format_number(isnan(term->number) ? 0 : term->number);
        const char *name = isnan(term->number) ? term->first_spelling : number.string;
        seed = XXH3_64bits_withSeed(name, strlen(name), seed);
    }
    return seed;
}

void vocabulary_free(struct vocabulary *vocabulary)
{
    for (size_t i = 0; i < vocabulary->count; i++) {
        free(vocabulary->terms[i].name);
        free(vocabulary->terms[i].first_spelling);
    }
    free(vocabulary->terms);
    name_index_free(&vocabulary->spellings);
    name_index_free(&vocabulary->folded);
    *vocabulary = (struct vocabulary){0};
}
