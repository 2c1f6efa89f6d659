#include "worker/data/table/value.h"

#include "base/memory.h"

#include <string.h>

/* What pandas, R, Excel, databases and the UCI repository write. "None" and "-" are often values. */
static const char *const usual_markers[] = {"NA", "N/A", "#N/A", "<NA>", "NaN", "-NaN", "null", "\\N", "?"};

static bool is_word(struct cell cell, const char *word)
{
    return strlen(word) == cell.length && strncasecmp(cell.text, word, cell.length) == 0;
}

/* A marker of -999 stands for -999.0 too. */
static bool is_same_number(struct cell cell, const char *marker)
{
    static const struct strings no_markers;
    struct decimal ours, theirs;
    return decimal_parse(marker, strlen(marker), '.', &theirs) &&
           value_read(cell, 0, &no_markers, &ours) == VALUE_NUMBER && ours.value == theirs.value;
}

bool value_is_missing(struct cell cell, const struct strings *markers)
{
    bool is_missing = cell.length == 0;
    for (size_t i = 0; !is_missing && i < markers->count; i++)
        is_missing = is_word(cell, markers->items[i]) || is_same_number(cell, markers->items[i]);
    for (size_t i = 0; !is_missing && markers->count == 0 && i < COUNT_OF(usual_markers); i++)
        is_missing = is_word(cell, usual_markers[i]);
    return is_missing;
}

enum value_kind value_read(struct cell cell, char mark, const struct strings *markers, struct decimal *out)
{
    if (markers->count > 0 && value_is_missing(cell, markers))
        return VALUE_MISSING;
    if (decimal_parse(cell.text, cell.length, (char)(mark ? mark : '.'), out) ||
        (!mark && decimal_parse(cell.text, cell.length, ',', out)))
        return VALUE_NUMBER;

    *out = (struct decimal){.value = is_word(cell, "true")};
    if (out->value == 1 || is_word(cell, "false"))
        return VALUE_NUMBER;
    return value_is_missing(cell, markers) ? VALUE_MISSING : VALUE_TEXT;
}
