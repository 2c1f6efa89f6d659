/* Numbers as tables have them: with a decimal point or a decimal comma, and with thousands set apart by the
 * other of the two, a space or an apostrophe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct decimal {
    double value;
    bool has_mark;     /* it has a decimal mark */
    bool is_grouped;   /* a dot or a comma sets its thousands apart */
    bool is_ambiguous; /* with the other decimal mark it is another number, as 1.250 is */
};

/* Whether that many digits, before a separator, could be the first group of a number. Digits are too random
 * to branch on. */
static inline bool decimal_could_be_group(const char *digits, size_t count)
{
    return (count - 1 < 3) & (*digits != '0');
}

/* For decimal_parse. It takes any number, and needs at least a byte. */
bool decimal_parse_long(const char *start, size_t length, char mark, struct decimal *out);

/* Counts and pixels have one to three digits, in no order that a loop's branch could learn. */
static inline bool decimal_parse_small(const char *text, size_t length, struct decimal *out)
{
    unsigned first = (unsigned)(text[0] - '0'), middle = (unsigned)(text[length / 2] - '0'),
             last = (unsigned)(text[length - 1] - '0');
    static const unsigned weights[][2] = {{0, 0}, {10, 0}, {100, 10}};
    out->value = first * weights[length - 1][0] + middle * weights[length - 1][1] + last;
    out->has_mark = out->is_grouped = out->is_ambiguous = false;
    return (first <= 9) & (middle <= 9) & (last <= 9);
}

/* `mark` is '.' or ','. False unless all of the text is one finite number.
 *
 * Most cells are a few digits and perhaps the mark. A double holds those digits and their power of ten
 * exactly, so one division rounds as it should. */
__attribute__((always_inline)) static inline bool decimal_parse(const char *text, size_t length, char mark,
                                                                struct decimal *out)
{
    static const double powers[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12};
    if (length - 1 >= sizeof powers / sizeof *powers)
        return length > 0 && decimal_parse_long(text, length, mark, out);

    if (length <= 3 && decimal_parse_small(text, length, out))
        return true;

    size_t sign = *text == '-', mark_at = length;
    int64_t digits = 0;
    for (size_t i = sign; i < length; i++) {
        unsigned digit = (unsigned)(text[i] - '0');
        if (digit <= 9)
            digits = 10 * digits + digit;
        else if (text[i] == mark && mark_at == length)
            mark_at = i;
        else
            return decimal_parse_long(text, length, mark, out);
    }

    out->has_mark = mark_at < length;
    size_t decimals = length - mark_at - out->has_mark;
    out->value = (double)digits * (1 - 2 * (int)sign) / powers[decimals];
    out->is_grouped = false;
    out->is_ambiguous = decimals == 3 && decimal_could_be_group(text + sign, mark_at - sign);
    return length > sign + out->has_mark;
}

static inline char decimal_other_mark(char mark)
{
    return mark == '.' ? ',' : '.';
}

#ifdef __cplusplus
}
#endif
