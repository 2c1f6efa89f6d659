#include "base/spelling.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { WORD_MAX = 63 };

static bool same_letter(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* Edits from one word to the other, where swapping two neighbours counts as one. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t rows = strnlen(a, WORD_MAX), columns = strnlen(b, WORD_MAX);
    size_t edits[WORD_MAX + 1][WORD_MAX + 1];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                edits[i][j] = i + j;
                continue;
            }
            size_t best = size_min(edits[i - 1][j], edits[i][j - 1]) + 1;
            best = size_min(best, edits[i - 1][j - 1] + !same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                best = size_min(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = best;
        }
    }
    return edits[rows][columns];
}

/* As "gloo" in "Backend.GLOO", or "epochs" in "max_epochs". */
static bool contains(const char *whole, const char *part)
{
    return strlen(part) >= 3 && strcasestr(whole, part);
}

void spelling_offer(struct spelling *spelling, const char *known)
{
    text_printf(&spelling->known, "%s%s", spelling->known.length ? ", " : "", known);

    size_t distance = edit_distance(spelling->typed, known), length = strlen(known);
    bool near = (distance <= size_max(1, length / 3) && distance < length) ||
                contains(spelling->typed, known) || contains(known, spelling->typed);
    if (near && (!spelling->nearest[0] || distance < spelling->distance)) {
        snprintf(spelling->nearest, sizeof spelling->nearest, "%s", known);
        spelling->distance = distance;
    }
}

void spelling_advise(struct spelling *spelling, const char *label, struct error *err)
{
    struct text advice = {0};
    text_printf(&advice, "%s", err->message);
    if (strchr(spelling->typed, ':'))
        text_printf(&advice, "; a colon needs a space after it");
    else if (spelling->nearest[0])
        text_printf(&advice, "; did you mean '%s'?", spelling->nearest);
    text_printf(&advice, " (%s: %s)", label, spelling->known.length ? spelling->known.data : "none");

    error_format(err, "%s", advice.data);
    text_free(&advice);
    text_free(&spelling->known);
}
