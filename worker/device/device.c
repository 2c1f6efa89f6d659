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

struct arena_block {
    void *memory;
    size_t arenas;
    bool is_parked;
};

void device_arena_adopt(struct device_arena *arena, void *memory)
{
    struct arena_block *block = *APPEND(arena->blocks, arena->count) = memory_new(1, sizeof *block);
    *block = (struct arena_block){memory, .arenas = 1};
}

enum status device_arena_allocate(struct device_arena *arena, size_t bytes, void *out, struct error *err)
{
    void *memory = NULL;
    enum status status = arena->device->ops->allocate(arena->device, bytes, &memory, err);
    if (status == STATUS_OK)
        device_arena_adopt(arena, memory);
    memcpy(out, &memory, sizeof memory);
    return status;
}

static void release(struct device *device, struct arena_block *block)
{
    if (--block->arenas > 0)
        return;
    device->ops->release(device, block->memory);
    free(block);
}

void device_arena_release(struct device_arena *arena)
{
    for (size_t i = 0; i < arena->count; i++)
        release(arena->device, arena->blocks[i]);
    free(arena->blocks);
    *arena = (struct device_arena){.device = arena->device};
}

static struct arena_block **find_block(const struct device_arena *arena, const void *memory)
{
    for (size_t i = 0; i < arena->count; i++)
        if (arena->blocks[i]->memory == memory)
            return &arena->blocks[i];
    return NULL;
}

bool device_arena_share(struct device_arena *arena, const struct device_arena *other, const void *memory)
{
    struct arena_block **block = find_block(other, memory);
    if (!block || (*block)->is_parked)
        return false;
    (*block)->arenas++;
    *APPEND(arena->blocks, arena->count) = *block;
    return true;
}

enum status device_arena_park(struct device_arena *arena, void *address, struct error *err)
{
    void *memory;
    memcpy(&memory, address, sizeof memory);
    struct arena_block **found = find_block(arena, memory), *block = found ? *found : NULL;
    if (!block || block->arenas > 1)
        return STATUS_OK;

    block->is_parked = true;
    enum status status = arena->device->ops->park(arena->device, &block->memory, err);
    memcpy(address, &block->memory, sizeof block->memory);
    return status;
}

void device_arena_release_block(struct device_arena *arena, void *memory)
{
    struct arena_block **block = find_block(arena, memory);
    if (!block)
        return;

    release(arena->device, *block);
    *block = arena->blocks[--arena->count];
}
