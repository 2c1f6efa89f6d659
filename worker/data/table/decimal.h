/* Numbers as tables have them: with a decimal point or a decimal comma, and with thousands set apart by the
 * other of the two, a space or an apostrophe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct decimal {
    double value;
    bool has_mark;     /* it has a decimal mark */
    bool is_grouped;   /* a dot or a comma sets its thousands apart */
    bool is_ambiguous; /* with the other decimal mark it is another number, as 1.250 is */
};

/* `mark` is '.' or ','. False unless all of the text is one finite number. */
bool decimal_parse(const char *text, size_t length, char mark, struct decimal *out);

static inline char decimal_other_mark(char mark)
{
    return mark == '.' ? ',' : '.';
}

#ifdef __cplusplus
}
#endif
