/* The scheduler numbers generations from 1. Workers number theirs with room in between, for the interim ones
 * that they form by themselves while it is away. Checkpoints' parts and held shards carry the workers'
 * numbers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { GENERATION_INTERIM_BITS = 16 };

static inline uint64_t generation_of_workers(uint64_t of_scheduler)
{
    return of_scheduler << GENERATION_INTERIM_BITS;
}

/* For an interim generation, the one that it follows. */
static inline uint64_t generation_of_scheduler(uint64_t of_workers)
{
    return of_workers >> GENERATION_INTERIM_BITS;
}

static inline bool generation_is_interim(uint64_t of_workers)
{
    return of_workers != generation_of_workers(generation_of_scheduler(of_workers));
}
