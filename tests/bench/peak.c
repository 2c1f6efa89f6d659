/* Prints the GFLOP/s that one core keeps up for a second with nothing but fused multiply-adds, in the vectors
 * of the kernels that troupe chooses here. */
#include "base/clock.h"
#include "worker/device/cpu/kernels.h"

#include <stdio.h>
#include <string.h>

enum { CHAINS = 12 /* enough to hide their latency */, REPEATS = 100000 };

static volatile float factor = 0.5F, result;

/* Returns the operations that it has made. */
#define DEFINE_CHAINS(name, lanes, ...) \
    __attribute__((__VA_ARGS__)) static double name(void) \
    { \
        __attribute__((vector_size((lanes) * sizeof(float)))) float sums[CHAINS], x = {0}; \
        x += factor; \
        for (int i = 0; i < CHAINS; i++) \
            sums[i] = x * (float)i; \
        for (int repeat = 0; repeat < REPEATS; repeat++) \
            for (int i = 0; i < CHAINS; i++) \
                sums[i] = sums[i] * x + x; \
        for (int i = 0; i < CHAINS * (lanes); i++) \
            result = sums[i % CHAINS][i / CHAINS]; \
        return 2.0 * REPEATS * CHAINS * (lanes); \
    }

#if defined(__x86_64__)
DEFINE_CHAINS(in_avx512, 16, target("avx512f"))
DEFINE_CHAINS(in_avx2, 8, target("avx2,fma"))
#endif
DEFINE_CHAINS(in_any, 4, noinline)

int main(void)
{
    struct error err;
    const struct kernel_set *kernels;
    if (kernel_set_choose(&kernels, &err) != STATUS_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }

    double (*chains)(void) = in_any;
#if defined(__x86_64__)
    chains = strcmp(kernels->name, "avx512") == 0 ? in_avx512
             : strcmp(kernels->name, "avx2") == 0 ? in_avx2
                                                  : chains;
#endif
    double operations = 0;
    int64_t began = clock_nanoseconds(), elapsed = 0;
    for (; elapsed < 1000000000; elapsed = clock_nanoseconds() - began)
        operations += chains();
    printf("%.1f\n", operations / (double)elapsed);
    return 0;
}
