#include "base/scalar.h"

#include "base/memory.h"
#include "base/spelling.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { NUMERAL_MAX = 64 };

/* Copies the leading numeral without its digit separators, and returns what follows it. Checking the
 * characters excludes what strtod would also accept: nan, inf and hexadecimal. */
static const char *take_numeral(const char *text, char numeral[static NUMERAL_MAX])
{
    size_t length = 0;
    for (; *text && strchr("0123456789+-.eE_", *text) && length + 1 < NUMERAL_MAX; text++) {
        bool separates =
            *text == '_' && length > 0 && isdigit((unsigned char)text[-1]) && isdigit((unsigned char)text[1]);
        if (!separates)
            numeral[length++] = *text;
    }
    numeral[length] = '\0';
    return text;
}

static bool numeral_value(const char *numeral, double *out)
{
    char *end;
    *out = strtod(numeral, &end);
    return end != numeral && *end == '\0' && isfinite(*out);
}

static bool numeral_integer(const char *numeral, int64_t *out)
{
    char *end;
    errno = 0;
    *out = strtoll(numeral, &end, 10);
    if (end != numeral && *end == '\0')
        return errno == 0;

    double number;
    if (!numeral_value(numeral, &number) || number != floor(number) || fabs(number) > 0x1p53)
        return false;
    *out = (int64_t)number;
    return true;
}

static bool within(double number, struct bounds bounds)
{
    return (bounds.above ? number > bounds.least : number >= bounds.least) &&
           (bounds.below ? number < bounds.most : number <= bounds.most);
}

static bool refuse(struct error *err, const char *expected, const char *found)
{
    return error_set(err, false, "expected %s, found %s", expected, format_quoted(found).string);
}

/* Whether the user may have meant another number. 010 is eight in YAML 1.1, and 024 is what is left of 1,024
 * in a list. 10.000 is ten thousand in much of the world. */
static bool is_misleading(const char *numeral, int64_t value)
{
    return fnmatch("?([+-])[1-9]?([0-9])?([0-9]).000", numeral, FNM_EXTMATCH) == 0 ||
           (fnmatch("?([+-])0+([0-9])", numeral, FNM_EXTMATCH) == 0 && (value >= 8 || value <= -8));
}

bool scalar_integer(const char *text, int64_t least, int64_t most, int64_t *out, struct error *err)
{
    char numeral[NUMERAL_MAX];
    int64_t value;
    if (*take_numeral(text, numeral) || !numeral_integer(numeral, &value) || value < least || value > most)
        return refuse(err, describe_integer_range(least, most).string, text);
    if (is_misleading(numeral, value))
        return refuse(err, "a whole number with no leading zero and no separator of thousands", text);
    *out = value;
    return true;
}

bool scalar_number(const char *text, struct bounds bounds, double *out, struct error *err)
{
    char numeral[NUMERAL_MAX];
    double value;
    if (*take_numeral(text, numeral) || !numeral_value(numeral, &value) || !within(value, bounds))
        return refuse(err, describe_number_range(bounds).string, text);
    *out = value;
    return true;
}

bool scalar_boolean(const char *text, bool *out, struct error *err)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *out = i % 2;
            return true;
        }
    }
    return refuse(err, "true or false", text);
}

bool scalar_duration(const char *text, struct bounds bounds, int64_t *out, struct error *err)
{
    static const struct {
        const char *name;
        double milliseconds;
    } units[] = {{"", 1e3}, {"ms", 1}, {"s", 1e3}, {"m", 60e3}, {"min", 60e3}, {"h", 3600e3}, {"d", 86400e3}};

    char numeral[NUMERAL_MAX];
    const char *unit = take_numeral(text, numeral);
    unit += *unit == ' ';
    for (size_t i = bounds.needs_unit; i < COUNT_OF(units); i++) {
        double value;
        if (strcasecmp(unit, units[i].name) == 0 && numeral_value(numeral, &value) &&
            within(value * units[i].milliseconds, bounds)) {
            *out = llround(value * units[i].milliseconds);
            return true;
        }
    }
    return error_set(err, false, "expected a time from %s to %s, such as 500ms, 10s, 2m or 1.5h, found %s",
                     format_duration(bounds.least / 1e3).string, format_duration(bounds.most / 1e3).string,
                     format_quoted(text).string);
}

bool scalar_bytes(const char *text, int64_t *out, struct error *err)
{
    static const char prefixes[] = "KMGT";
    char numeral[NUMERAL_MAX];
    const char *unit = take_numeral(text, numeral);
    unit += *unit == ' ';
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;

    double value;
    if (!numeral_value(numeral, &value) ||
        fnmatch("?([kmgt]?(i))?(b)", unit, FNM_EXTMATCH | FNM_CASEFOLD) != 0)
        return refuse(err, SCALAR_BYTES, text);
    value = ldexp(value, prefix ? 10 * (int)(prefix - prefixes + 1) : 0);
    if (value < 0x1p20 || value > 0x1p46)
        return refuse(err, SCALAR_BYTES, text);
    *out = llround(value);
    return true;
}

bool scalar_choice(const char *text, const char *const *choices, int *out, struct error *err)
{
    for (int i = 0; choices[i]; i++) {
        if (strcasecmp(text, choices[i]) == 0) {
            *out = i;
            return true;
        }
    }

    struct spelling spelling = {.typed = text};
    for (int i = 0; choices[i]; i++)
        spelling_offer(&spelling, choices[i]);
    error_format(err, "%s is not allowed", format_quoted(text).string);
    spelling_advise(&spelling, "allowed", err);
    return false;
}

struct short_string describe_integer_range(int64_t least, int64_t most)
{
    struct short_string short_string = {"a whole number"};
    if (most < INT64_MAX)
        snprintf(short_string.string, sizeof short_string.string,
                 "a whole number from %" PRId64 " to %" PRId64, least, most);
    else if (least > INT64_MIN)
        snprintf(short_string.string, sizeof short_string.string, "a whole number of at least %" PRId64,
                 least);
    return short_string;
}

struct short_string describe_number_range(struct bounds bounds)
{
    char least[32] = "", most[32] = "";
    if (isfinite(bounds.least))
        snprintf(least, sizeof least, " %s %g", bounds.above ? "above" : "of at least", bounds.least);
    if (isfinite(bounds.most))
        snprintf(most, sizeof most, " %s %g", bounds.below ? "below" : "at most", bounds.most);

    struct short_string short_string;
    snprintf(short_string.string, sizeof short_string.string, "a number%s%s%s", least,
             *least && *most ? " and" : "", most);
    return short_string;
}
