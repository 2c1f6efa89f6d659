/* Checks the matrices that a model gives to kernels. A wrong one fails the pass. */
#pragma once

#include "worker/model/pass.h"

/* What an argument may be, beside a plain matrix of floats. */
enum {
    PLAIN = 0,
    TRANSPOSED = 1,
    PARAMETER = 2,   /* of the job's precision */
    NARROW = 4,      /* a narrow buffer */
    ONLY_NARROW = 8, /* it must be one */
};

/* Each returns whether the pass is still good. The second wants the shape of `other`, and no `may_be`. */
bool argument_fits(struct pass *pass, const char *argument, troupe_matrix matrix, size_t rows, size_t columns,
                   unsigned may_be);
bool argument_is_like(struct pass *pass, const char *argument, troupe_matrix matrix, troupe_matrix other);

/* Whether `out` and `qkv` have the pass's rows, and the columns for that many heads. */
bool arguments_fit_attention(struct pass *pass, troupe_matrix out, troupe_matrix qkv, size_t heads,
                             unsigned may_be);

static inline bool is_narrow(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_NARROW;
}
