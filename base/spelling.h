/* "Did you mean": suggests the nearest known word for one that the user mistyped. */
#pragma once

#include "base/error.h"
#include "base/text.h"

/* Start with {.typed = word}, offer each known word, then ask for advice once. */
struct spelling {
    const char *typed;
    struct text known;
    char nearest[64]; /* empty while nothing is near */
    size_t distance;
};

void spelling_offer(struct spelling *spelling, const char *known);

/* Appends "; did you mean 'b'? (<label>: a, b)" to the error, and frees what `spelling` held. */
void spelling_advise(struct spelling *spelling, const char *label, struct error *err);
