/* A Record as a line of events.jsonl. */
#pragma once

#include "base/text.h"
#include "rpc/proto/executor.pb-c.h"

/* Appends the line. A number that is not finite becomes null, and bytes that are not UTF-8 become "?". */
void record_write_json(const Record *record, struct text *out);
