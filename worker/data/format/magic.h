/* Formats that troupe does not read, recognised by their magic numbers, so that none is taken for text or
 * tokens. */
#pragma once

#include "base/file.h"

/* STATUS_OK if the file is none of them. Otherwise the error says what it is, and what to do. */
enum status magic_refuse(struct mapping file, struct error *err);
