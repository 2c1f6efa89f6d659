#include "worker/train/vote.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum status vote_open(struct vote *vote, struct device *device, struct collective *group, size_t tensors,
                      struct error *err)
{
    size_t bytes = sizeof(struct ballot) + tensors * sizeof(double);
    void *memory = NULL;
    enum status status = device->ops->allocate(device, bytes, &memory, err);
    *vote = (struct vote){device, group, bytes, memory, memory_new(1, bytes), memory_new(1, bytes)};
    return status;
}

void vote_close(struct vote *vote)
{
    free(vote->cast);
    free(vote->tally);
}

enum status vote_hold(struct vote *vote, struct error *err)
{
    struct device *device = vote->device;
    size_t skipped = offsetof(struct ballot, samples), bytes = vote->bytes - skipped;
    device_upload(device, (char *)vote->on_device + skipped, (char *)vote->cast + skipped, bytes);
    memset(vote->cast, 0, vote->bytes);

    struct operation sum = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, vote->on_device,
                            .count = vote->bytes / sizeof(double)};
    enum status status = collective_run(vote->group, &sum, err);
    if (status == STATUS_OK)
        status = device->ops->download(device, vote->tally, vote->on_device, vote->bytes, err);
    device->ops->zero(device, vote->on_device, skipped);
    return status;
}
