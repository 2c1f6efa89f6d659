#include "worker/data/decimal.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define MINUS_SIGN "\xE2\x88\x92"

enum { MOST_BYTES = 400 }; /* for a double with all its digits and no exponent */

/* The length of the separator before a group of exactly three digits, or 0. */
static size_t group_at(const char *text, char point)
{
    const char *const separators[] = {point == '.' ? "," : ".", " ",           "'", "\xC2\xA0",
                                      "\xE2\x80\xAF",           "\xE2\x80\x99"};
    for (size_t i = 0; i < COUNT_OF(separators); i++) {
        size_t length = strlen(separators[i]);
        if (strncmp(text, separators[i], length) == 0 && strspn(text + length, DIGITS) == 3)
            return length;
    }
    return 0;
}

bool decimal_parse(const char *text, struct notation notation, double *out)
{
    char plain[MOST_BYTES + 1], *to = plain;
    if (strlen(text) > MOST_BYTES)
        return false;

    size_t sign = strncmp(text, MINUS_SIGN, 3) == 0 ? 3 : *text == '-' || *text == '+';
    if (sign && *text != '+')
        *to++ = '-';
    text += sign;

    size_t whole = strspn(text, DIGITS);
    bool may_group = notation.is_grouped && whole >= 1 && whole <= 3 && *text != '0';
    to = mempcpy(to, text, whole);
    text += whole;
    for (size_t gap; may_group && (gap = group_at(text, notation.point)); text += gap + 3)
        to = mempcpy(to, text + gap, 3);

    if (*text == notation.point)
        *to++ = '.', text++;
    if (text[strspn(text, DIGITS "eE+-")])
        return false;
    memcpy(to, text, strlen(text) + 1);

    char *end;
    *out = strtod(plain, &end);
    return end > plain && !*end && isfinite(*out);
}
