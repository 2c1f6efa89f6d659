/* Single JSON values, for answers that are written piece by piece. Each is appended after `before`. */
#pragma once

#include "base/text.h"

/* null unless it is finite. */
void write_json_number(const char *before, double number, struct text *out);

/* null for NULL. */
void write_json_string(const char *before, const char *string, struct text *out);
