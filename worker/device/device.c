#include "worker/device/device.h"

#include "base/memory.h"
#include "base/numbers.h"
#include "worker/device/cpu/cpu.h"
#include "worker/device/cpu/kernels.h"
#include "worker/device/gpu.h"

#include <stdlib.h>
#include <string.h>

enum status device_find(const char *name, const struct device_ops **out, struct error *err)
{
    if (strcmp(name, "cuda") != 0) {
        const struct kernel_set *kernels;
        *out = &cpu_device;
        return kernel_set_choose(&kernels, err);
    }

    struct gpus gpus;
    const struct gpu_module *module;
    enum status status = gpus_discover(&gpus, err);
    if (status == STATUS_OK)
        status = gpu_module_load(&module, err);
    if (status != STATUS_OK)
        return error_wrap(err, status, "cuda is not available (available: auto, cpu)");
    *out = module->device;
    return STATUS_OK;
}

void device_upload(struct device *device, void *destination, const void *host, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += DEVICE_CHUNK_BYTES) {
        size_t length = size_min(DEVICE_CHUNK_BYTES, bytes - at);
        memcpy(device->ops->stage(device, (char *)destination + at, length), (const char *)host + at, length);
        device->ops->upload(device);
    }
}

enum status pool_allocate(struct pool *pool, size_t bytes, void *out, struct error *err)
{
    void *memory = NULL;
    enum status status = pool->device->ops->allocate(pool->device, bytes, &memory, err);
    if (status == STATUS_OK)
        *APPEND(pool->blocks, pool->count) = memory;
    memcpy(out, &memory, sizeof memory);
    return status;
}

void pool_release(struct pool *pool)
{
    for (size_t i = 0; i < pool->count; i++)
        pool->device->ops->release(pool->device, pool->blocks[i]);
    free(pool->blocks);
    *pool = (struct pool){.device = pool->device};
}
