/* Bytes that may be more than memory holds: they go to a file with no name, which is then mapped. */
#pragma once

#include "base/file.h"

#include <stdio.h>

struct spool {
    FILE *file;
    char *buffer;
};

/* Creates the file in path_temporary(). */
enum status spool_open(struct spool *spool, struct error *err);

/* A failure is reported by spool_finish. */
void spool_write(struct spool *spool, const void *bytes, size_t size);

/* Closes the spool and maps what was written. The caller unmaps *out. */
enum status spool_finish(struct spool *spool, struct mapping *out, struct error *err);
void spool_discard(struct spool *spool);
