#include "scheduler/dashboard/json_values.h"

#include "base/memory.h"
#include "rpc/proto/json.h"

#include <jansson.h>
#include <math.h>
#include <stdlib.h>

void write_json_number(const char *before, double number, struct text *out)
{
    if (isfinite(number))
        text_printf(out, "%s%.9g", before, number); /* all the digits of a float */
    else
        text_printf(out, "%snull", before);
}

void write_json_string(const char *before, const char *string, struct text *out)
{
    char *valid = string ? string_valid_utf8(string) : NULL;
    json_t *value = valid ? json_string_nocheck(valid) : json_null();
    char *literal = memory_require(json_dumps(value, JSON_ENCODE_ANY));
    text_printf(out, "%s%s", before, literal);
    free(literal);
    json_decref(value);
    free(valid);
}
