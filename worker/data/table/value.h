/* What a cell holds: nothing, a number or text. */
#pragma once

#include "base/string_list.h"
#include "worker/data/table/csv.h"
#include "worker/data/table/decimal.h"

enum value_kind { VALUE_MISSING, VALUE_NUMBER, VALUE_TEXT };

/* An empty cell is missing, and so is one that equals one of `markers`. With no markers, the usual ones such
 * as NA and null count. */
bool value_is_missing(struct cell cell, const struct strings *markers);

/* `mark` is the decimal mark, or 0 for whichever makes it a number. True and false are 1 and 0. */
enum value_kind value_read(struct cell cell, char mark, const struct strings *markers, struct decimal *out);
