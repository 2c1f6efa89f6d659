/* Bytes that may be more than memory holds: they go to a file with no name, which is then mapped. */
#pragma once

#include "base/file.h"

#include <stdio.h>

struct spool {
    FILE *file;
    char *buffer;
};

/* In path_temporary(). */
enum status spool_open(struct spool *spool, struct error *err);

/* A failure is reported by spool_finish. */
void spool_write(struct spool *spool, const void *bytes, size_t size);

/* Closes it. The caller unmaps *out. */
enum status spool_finish(struct spool *spool, struct mapping *out, struct error *err);
void spool_discard(struct spool *spool);
