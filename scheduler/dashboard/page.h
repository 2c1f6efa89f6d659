/* The page, whose parts are built into the program. */
#pragma once

#include "base/text.h"

/* Only the script and the style that carry `nonce` may run. */
void page_write(const char *nonce, struct text *out);
