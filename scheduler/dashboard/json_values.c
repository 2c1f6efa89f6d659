#include "scheduler/dashboard/json_values.h"

#include "rpc/proto/json.h"

#include <math.h>

void write_json_number(const char *before, double number, struct text *out)
{
    if (isfinite(number))
        text_printf(out, "%s%.9g", before, number); /* all the digits of a float */
    else
        text_printf(out, "%snull", before);
}

void write_json_string(const char *before, const char *string, struct text *out)
{
    text_printf(out, "%s%s", before, string ? "" : "null");
    if (string)
        string_write_json(string, out);
}
