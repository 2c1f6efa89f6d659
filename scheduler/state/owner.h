/* The owners of jobs. Number 0 is the one that the cluster's own token stands for. An owner is never
 * removed, so neither its name nor its number passes to another. */
#pragma once

#include "scheduler/state/state.h"

enum { MAX_OWNERS = 4096 };

/* Reads them from the store, and gives the core their limits and usage. */
enum status owners_restore(struct scheduler *scheduler, struct error *err);

/* Stores what the core has charged each, so that a restart keeps the fair order. */
void owners_store_usage(struct scheduler *scheduler);

/* Its number, or the count of owners if none has that name. */
uint32_t owner_number(const struct scheduler *scheduler, const char *name);

/* A record for one that is new. */
StoredOwner *owner_create(const char *name);

/* Takes the record, and stores it under a number that is in use or is the next. Only if that succeeds does it
 * replace the one in memory. */
enum status owner_replace(struct scheduler *scheduler, uint32_t number, StoredOwner *owner,
                          struct error *err);

struct owner_limits owner_limits_of(const OwnerSettings *settings);

static inline bool owner_is_revoked(const struct scheduler *scheduler, uint32_t number)
{
    return number > 0 && !*scheduler->owners[number]->token_digest;
}
