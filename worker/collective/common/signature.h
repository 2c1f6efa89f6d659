/* Detects ranks that disagree about an operation. Each rank sends its peers a signature of what it is about
 * to do, so a mismatch is an error that names both ranks, and not a hang. */
#pragma once

#include "worker/collective/collective.h"

/* What the ranks must agree on. It has no padding. */
struct signature {
    uint64_t count, sequence_number;
    int16_t kind, type;
    int32_t root;
    char purpose[168];
};

void signature_make(struct signature *signature, const struct operation *operation);

/* Names both ranks and what each asked for, if they differ. */
enum status signature_check(const struct signature *ours, int rank, const struct signature *theirs, int peer,
                            struct error *err);
enum status p2p_op_check(const struct p2p_op *receive, int rank, size_t bytes_sent, struct error *err);
