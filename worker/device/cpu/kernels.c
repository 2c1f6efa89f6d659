#include "worker/device/cpu/kernels.h"

#include "base/scalar.h"

#include <stdlib.h>

size_t kernel_sets_usable(const struct kernel_set *out[KERNEL_SET_COUNT])
{
    size_t count = 0;
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl"))
        out[count++] = &kernels_avx512;
    if (avx2)
        out[count++] = &kernels_avx2;
#endif
    out[count++] = &kernels_portable;
    return count;
}

enum status kernel_set_choose(const struct kernel_set **out, struct error *err)
{
    const struct kernel_set *sets[KERNEL_SET_COUNT];
    const char *names[KERNEL_SET_COUNT + 1] = {0};
    for (size_t i = kernel_sets_usable(sets); i-- > 0;)
        names[i] = sets[i]->name;

    int index = 0;
    const char *wanted = getenv("TROUPE_KERNELS");
    if (wanted && *wanted && !scalar_choice(wanted, names, &index, err))
        return error_wrap(err, STATUS_INVALID, "TROUPE_KERNELS on this processor");
    *out = sets[index];
    return STATUS_OK;
}
