/* A fingerprint names what one process has loaded, for comparing with a checkpoint's or another worker's. */
#pragma once

#include "base/text.h"
#include "rpc/proto/elastic.pb-c.h"

#include <stdbool.h>

struct fingerprint_items {
    FingerprintItem *const *items;
    size_t count;
};

/* Appends "<name> is a here, but b <there>" for each difference, up to a few. Returns whether there is none.
 * An item that only we have is passed over: a later release, or a model's new option, may add some. */
bool fingerprint_compare(struct fingerprint_items ours, struct fingerprint_items theirs, const char *there,
                         struct text *out);

/* The same for equal fingerprints, and never 0. */
uint64_t fingerprint_digest(const Fingerprint *fingerprint);

/* The first rank that has loaded what the job began with, or else what most nodes have. Without such a
 * majority it is rank 0, and *is_certain is false. */
size_t fingerprint_find_reference(const Members *members, const RankAssignment *assignment, bool *is_certain);

/* Refuses to train beside a worker that has loaded something else. */
enum status fingerprint_check_peer(const Fingerprint *ours, const Fingerprint *theirs, size_t their_rank,
                                   struct error *err);

static inline struct fingerprint_items fingerprint_stored(const Fingerprint *fingerprint)
{
    return (struct fingerprint_items){fingerprint->stored, fingerprint->n_stored};
}

static inline struct fingerprint_items fingerprint_transient(const Fingerprint *fingerprint)
{
    return (struct fingerprint_items){fingerprint->transient, fingerprint->n_transient};
}
