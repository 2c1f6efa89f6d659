#include "worker/device/cpu/blas.h"

#include <blis.h>

/* BLIS identifies processors by their model numbers, and gives one newer than itself generic kernels that are
 * several times slower. What a processor can execute is the better guide. The Haswell and Zen kernels also
 * serve AVX-512 machines: only they have a path for the thin products of small batches. */
static void choose_kernels(void)
{
#if defined(__x86_64__) && defined(BLIS_CONFIG_HASWELL) && defined(BLIS_CONFIG_ZEN2)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        char id[16];
        snprintf(id, sizeof id, "%d", __builtin_cpu_is("amd") ? BLIS_ARCH_ZEN2 : BLIS_ARCH_HASWELL);
        setenv("BLIS_ARCH_TYPE", id, 0);
    }
#endif
}

void blas_start(void)
{
    choose_kernels();
    bli_init();
}

const char *blas_name(void)
{
    return bli_arch_string(bli_arch_query_id());
}

static inc_t row_step(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_TRANSPOSED ? 1 : (inc_t)matrix.stride;
}

static inc_t column_step(troupe_matrix matrix)
{
    return matrix.flags & TROUPE_TRANSPOSED ? (inc_t)matrix.stride : 1;
}

void blas_matmul(troupe_matrix c, troupe_matrix a, troupe_matrix b)
{
    float alpha = 1, beta = c.flags & TROUPE_ACCUMULATE ? 1 : 0;
    rntm_t one_thread = BLIS_RNTM_INITIALIZER; /* whatever OMP_NUM_THREADS says to a threaded BLIS */
    bli_sgemm_ex(BLIS_NO_TRANSPOSE, BLIS_NO_TRANSPOSE, (dim_t)c.rows, (dim_t)c.columns, (dim_t)a.columns,
                 &alpha, a.data, row_step(a), column_step(a), b.data, row_step(b), column_step(b), &beta,
                 c.data, row_step(c), column_step(c), NULL, &one_thread);
}
