/* The files that a worker sends to the scheduler, a chunk at a time. */
#pragma once

#include "base/file.h"
#include "rpc/proto/scheduler.pb-c.h"

/* Stores a chunk below `folder`, and refuses a name that would leave it. Until its last chunk a file has a
 * name that ends with `sender` and OUTPUT_PARTIAL, and a failure removes it. A chunk that comes twice does no
 * harm, unless it is appended. */
enum status chunk_write(const char *folder, uint64_t sender, const FileChunk *chunk, struct error *err);

/* Whether it goes on with a file that is no longer being written. */
bool chunk_is_stale(const char *folder, uint64_t sender, const FileChunk *chunk);
