#include "worker/data/table/advice.h"

#include "rpc/job/values.h"

#include <string.h>

struct column_list column_list_of(const TableSpec *settings, enum role role)
{
    if (role == ROLE_IGNORED)
        return (struct column_list){"data.table.ignore", settings->ignore, settings->n_ignore};
    if (role == ROLE_NUMERIC)
        return (struct column_list){"data.table.numeric", settings->numeric, settings->n_numeric};
    return (struct column_list){"data.table.categorical", settings->categorical, settings->n_categorical};
}

void advise_column_list(struct column_list list, char *const *names, size_t count, struct text *out)
{
    text_printf(out, "%s=[", list.key);
    for (size_t i = 0; i < list.count + count; i++) {
        text_printf(out, "%s", i ? ", " : "");
        value_write_string(i < list.count ? list.names[i] : names[i - list.count], out);
    }
    text_printf(out, "]");
}

void advise_on_stray_text(const TableSpec *settings, const char *cell, const char *column,
                          bool may_be_categorical, struct text *out)
{
    enum { MAX_MARKER_BYTES = 32 };
    if (!strpbrk(cell, "0123456789") && strlen(cell) <= MAX_MARKER_BYTES) {
        text_printf(out, "correct it, or delete a row of units; if it marks a missing value, set ");
        advise_column_list((struct column_list){"data.table.missing", settings->missing, settings->n_missing},
                           (char *const *)&cell, 1, out);
        if (may_be_categorical)
            text_printf(out, "; if the column holds categories, name it in data.table.categorical");
    } else if (may_be_categorical) {
        text_printf(out, "correct it, or if the column holds categories, set ");
        advise_column_list(column_list_of(settings, ROLE_CATEGORICAL), (char *const *)&column, 1, out);
    } else {
        text_printf(
            out,
            "write a plain number, with no unit or sign of currency; a column of something else belongs in "
            "data.table.ignore or data.table.categorical");
    }
}
