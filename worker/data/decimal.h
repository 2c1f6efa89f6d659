/* Numbers as tables have them. */
#pragma once

#include <stdbool.h>

struct notation {
    char point;      /* '.' or ',' */
    bool is_grouped; /* thousands may be set apart, by the other of the two, a space or an apostrophe */
};

/* False unless all of `text` is one finite number. */
bool decimal_parse(const char *text, struct notation notation, double *out);
