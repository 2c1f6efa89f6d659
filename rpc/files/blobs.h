/* A folder of files that are named by their SHA-256: the scheduler's uploads, and a node's cache of them.
 * Any thread. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Of one job. */
enum { BLOBS_MAX_FILES = 2000000 };
#define BLOBS_MAX_BYTES ((uint64_t)16 << 30)

enum { BLOBS_KEPT_DAYS = 7 };
#define BLOBS_MAX_IDLE_BYTES ((uint64_t)32 << 30)

struct digest {
    char hex[65];
};

/* SHA-256, of bytes as they come. */
struct hasher;
struct hasher *hasher_create(void);
void hasher_add(struct hasher *hasher, const void *bytes, size_t size);
struct digest hasher_finish(struct hasher *hasher);
void hasher_destroy(struct hasher *hasher); /* accepts NULL */

struct digest digest_of(const char *text);

/* Of a regular file as far as it reached when it was opened, which is *bytes. */
enum status blob_hash(const char *path, struct digest *out, uint64_t *bytes, struct error *err);

bool blob_is_name(const char *name);

/* Returns whether it is there, and counts as a use of it. */
bool blob_touch(const char *folder, const char *name);

/* Opens it for reading. The caller closes *fd. */
enum status blob_open(const char *folder, const char *name, int *fd, struct error *err);

/* Moves in a file that is known to have that hash. */
enum status blob_store(const char *folder, const char *name, const char *staged, struct error *err);

/* Removes those that have not been used for BLOBS_KEPT_DAYS, and then the oldest until BLOBS_MAX_IDLE_BYTES
 * are left. It spares any that was used in the last hour, so touch those that are needed first. It also
 * spares any that has another hard link, since removing that would free nothing. */
void blobs_sweep(const char *folder);
