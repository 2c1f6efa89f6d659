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

enum status device_arena_allocate(struct device_arena *arena, size_t bytes, void *out, struct error *err)
{
    void *memory = NULL;
    enum status status = arena->device->ops->allocate(arena->device, bytes, &memory, err);
    if (status == STATUS_OK)
        *APPEND(arena->blocks, arena->count) = memory;
    memcpy(out, &memory, sizeof memory);
    return status;
}

void device_arena_release(struct device_arena *arena)
{
    for (size_t i = 0; i < arena->count; i++)
        arena->device->ops->release(arena->device, arena->blocks[i]);
    free(arena->blocks);
    *arena = (struct device_arena){.device = arena->device};
}

static void **find_block(const struct device_arena *arena, const void *memory)
{
    for (size_t i = 0; i < arena->count; i++)
        if (arena->blocks[i] == memory)
            return &arena->blocks[i];
    return NULL;
}

enum status device_arena_park(struct device_arena *arena, void *address, struct error *err)
{
    void *memory;
    memcpy(&memory, address, sizeof memory);
    void **block = find_block(arena, memory);
    if (!block)
        return STATUS_OK;

    enum status status = arena->device->ops->park(arena->device, block, err);
    memcpy(address, block, sizeof *block);
    return status;
}

void device_arena_release_block(struct device_arena *arena, void *memory)
{
    void **block = find_block(arena, memory);
    if (!block)
        return;

    arena->device->ops->release(arena->device, memory);
    *block = arena->blocks[--arena->count];
}
