#include "worker/collective/common/sum.h"

#include "base/numbers.h"

#include <assert.h>

static void sum_halves(const struct kernel_set *kernels, uint32_t type, uint16_t *out,
                       const void *const *sources, size_t source_count, size_t count)
{
    enum { BLOCK = 1024 };
    for (size_t at = 0; at < count; at += BLOCK) {
        float total[BLOCK], more[BLOCK];
        size_t length = size_min(BLOCK, count - at);
        for (size_t source = 0; source < source_count; source++) {
            kernels->widen(source ? more : total, (const uint16_t *)sources[source] + at, length, type);
            if (source > 0)
                kernels->add(total, more, length);
        }
        kernels->narrow(out + at, total, length, type);
    }
}

void items_sum(const struct kernel_set *kernels, const struct operation *operation, void *out,
               const void *const *sources, size_t source_count, size_t count)
{
    assert(operation->type != ITEM_BYTE || count == 0);
    if (operation->type == ITEM_HALF) {
        sum_halves(kernels, operation->half_type, out, sources, source_count, count);
        return;
    }
    if (operation->type == ITEM_FLOAT) {
        kernels->sum(out, (const float *const *)sources, source_count, count);
        return;
    }

    for (size_t i = 0; i < count; i++) {
        double total = ((const double *)sources[0])[i];
        for (size_t source = 1; source < source_count; source++)
            total += ((const double *)sources[source])[i];
        ((double *)out)[i] = total;
    }
}
