/* Matrix products through BLIS, on the calling thread. */
#pragma once

#include <troupe/matrix.h>

/* Picks BLIS's kernels, once for the process. It sets an environment variable,
 * so main calls it before any thread starts. */
void blas_start(void);
const char *blas_name(void);

/* c = a b, or += with TROUPE_ACCUMULATE. */
void blas_matmul(troupe_matrix c, troupe_matrix a, troupe_matrix b);
