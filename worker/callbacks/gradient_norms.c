#include "worker/callbacks/gradient_norms.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

static enum status allocate(struct gradient_norms *norms, const struct replica *replica, struct error *err)
{
    norms->arena.device = replica->store.device;
    norms->per_tensor = gradients_sums_per_tensor(replica->gradients);
    norms->count = norms->per_tensor * replica->partition.sharding->tensors.count;
    norms->sums = memory_resize(norms->sums, norms->count * sizeof(double));
    return device_arena_allocate(&norms->arena, norms->count * sizeof(double), &norms->on_device, err);
}

enum status gradient_norms_measure(struct gradient_norms *norms, const struct replica *replica,
                                   struct error *err)
{
    enum status status = norms->on_device ? STATUS_OK : allocate(norms, replica, err);
    if (status != STATUS_OK)
        return status;

    struct device *device = norms->arena.device;
    device->ops->zero(device, norms->on_device, norms->count * sizeof(double));
    for (size_t tensor = 0; tensor < replica->partition.sharding->tensors.count; tensor++)
        gradients_add_tensor_squares(replica->gradients, tensor,
                                     norms->on_device + tensor * norms->per_tensor);
    return device->ops->download(device, norms->sums, norms->on_device, norms->count * sizeof(double), err);
}

double gradient_norms_of(const struct gradient_norms *norms, struct range tensors)
{
    double total = 0;
    for (size_t i = 0; i < tensors.count * norms->per_tensor; i++)
        total += norms->sums[tensors.first * norms->per_tensor + i];
    return sqrt(total);
}

void gradient_norms_free(struct gradient_norms *norms)
{
    device_arena_release(&norms->arena);
    free(norms->sums);
    *norms = (struct gradient_norms){0};
}
