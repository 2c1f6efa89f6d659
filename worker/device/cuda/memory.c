/* Allocates the GPU's memory, and keeps count of it. */
#include "worker/device/cuda/cuda.h"

#include "base/memory.h"
#include "base/numbers.h"

void cuda_zero(struct device *device, void *memory, size_t bytes)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->compute), "zero memory");
}

/* Either end may have been parked. */
void cuda_copy_bytes(struct device *device, void *destination, const void *source, size_t bytes)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, cuda->compute), "copy");
}

static enum status out_of_memory(const struct cuda *cuda, size_t bytes, struct error *err)
{
    size_t free_bytes = 0, total = 0;
    cudaMemGetInfo(&free_bytes, &total);
    return error_set(err, STATUS_NO_MEMORY,
                     "%s is out of memory: %zu bytes (%s) are wanted, and %zu (%s) of %s are free",
                     cuda->device.name, bytes, format_bytes(bytes).string, free_bytes,
                     format_bytes(free_bytes).string, format_bytes(total).string);
}

static cudaError_t allocate_on_device(const struct cuda *cuda, size_t bytes, void **out)
{
    if (!cuda->allocator)
        return cudaMalloc(out, bytes);
    *out = cuda->allocator->allocate(cuda->allocator->context, bytes);
    return *out ? cudaSuccess : cudaErrorMemoryAllocation;
}

static void keep_block(struct cuda *cuda, struct cuda_block block)
{
    *APPEND(cuda->blocks, cuda->block_count) = block;
    cuda->bytes_held += block.is_pinned ? 0 : block.bytes;
    cuda->peak_bytes = size_max(cuda->peak_bytes, cuda->bytes_held);
    cuda_zero(&cuda->device, block.memory, block.bytes);
}

static struct cuda_block *find_block(const struct cuda *cuda, const void *memory)
{
    struct cuda_block *block = cuda->blocks;
    while (block->memory != memory)
        block++;
    return block;
}

enum status cuda_allocate(struct device *device, size_t bytes, void **out, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    bytes += bytes == 0;
    cudaError_t result = allocate_on_device(cuda, bytes, out);
    if (result == cudaErrorMemoryAllocation && cuda_check_device(device, err) == STATUS_OK)
        return out_of_memory(cuda, bytes, err);

    if (result == cudaSuccess)
        keep_block(cuda, (struct cuda_block){*out, bytes, .is_pinned = false});
    cuda_check(cuda, result, "allocate memory");
    return cuda_status(cuda, err);
}

/* NCCL does not say what it will need. This is a generous guess, since all that it can cost is time. */
bool cuda_has_room(struct device *device, size_t bytes)
{
    enum { NCCL_BYTES = 1 << 30 };
    size_t free_bytes = 0, total = 0;
    cuda_check(cuda_of(device), cudaMemGetInfo(&free_bytes, &total), "measure the free memory");
    return free_bytes >= bytes + NCCL_BYTES;
}

/* With unified addressing, which every GPU that troupe supports has, the host's pointer is the device's. */
enum status cuda_allocate_pinned(struct device *device, size_t bytes, void **out, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    bytes += bytes == 0;
    cudaError_t result = cudaHostAlloc(out, bytes, cudaHostAllocMapped);
    if (result == cudaErrorMemoryAllocation && cuda_check_device(device, err) == STATUS_OK)
        return error_set(err, STATUS_NO_MEMORY, "%s is out of memory, and the host cannot pin %s for it",
                         device->name, format_bytes(bytes).string);

    if (result == cudaSuccess)
        keep_block(cuda, (struct cuda_block){*out, bytes, .is_pinned = true});
    cuda_check(cuda, result, "allocate pinned memory");
    return cuda_status(cuda, err);
}

enum status cuda_park(struct device *device, void **memory, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    struct cuda_block block = *find_block(cuda, *memory);
    if (block.is_pinned)
        return STATUS_OK;

    void *pinned;
    enum status status = cuda_allocate_pinned(device, block.bytes, &pinned, err);
    if (status != STATUS_OK)
        return status;

    cuda_copy_bytes(device, pinned, block.memory, block.bytes);
    cuda_release(device, block.memory);
    *memory = pinned;
    return cuda_status(cuda, err);
}

void cuda_release(struct device *device, void *memory)
{
    struct cuda *cuda = cuda_of(device);
    struct cuda_block *block = find_block(cuda, memory);
    copy_stream_download(device, NULL, NULL, 0, &(struct error){0}); /* a failure is reported later too */

    if (block->is_pinned)
        cudaFreeHost(memory);
    else if (cuda->allocator)
        cuda->allocator->release(cuda->allocator->context, memory);
    else
        cudaFree(memory);
    cuda->bytes_held -= block->is_pinned ? 0 : block->bytes;
    *block = cuda->blocks[--cuda->block_count];
}

static void release_workspace(struct cuda *cuda, struct cuda_block *space)
{
    if (space->memory)
        cuda_release(&cuda->device, space->memory);
    *space = (struct cuda_block){0};
}

void cuda_trim(struct device *device)
{
    struct cuda *cuda = cuda_of(device);
    for (size_t i = 0; i < COUNT_OF(cuda->workspaces); i++)
        release_workspace(cuda, &cuda->workspaces[i]);
    if (cuda->allocator)
        cuda->allocator->trim(cuda->allocator->context);
}

size_t cuda_peak_memory(struct device *device)
{
    return cuda_of(device)->peak_bytes;
}

troupe_matrix cuda_workspace(struct cuda *cuda, enum workspace index, size_t rows, size_t columns,
                             uint32_t type)
{
    enum { TENSOR_CORE_ALIGNMENT = 8 };
    struct cuda_block *space = &cuda->workspaces[index];
    size_t stride = round_up(columns, TENSOR_CORE_ALIGNMENT), bytes = rows * stride * type_size(type);
    if (bytes > space->bytes && cuda->status == STATUS_OK) {
        struct error err;
        release_workspace(cuda, space);
        enum status status = cuda_allocate(&cuda->device, bytes, &space->memory, &err);
        space->bytes = status == STATUS_OK ? bytes : 0;
        if (status == STATUS_NO_MEMORY)
            cuda->status = error_set(&cuda->failure, status,
                                     "%s; a smaller trainer.micro_batch_size would help", err.message);
    }
    return (troupe_matrix){space->memory, rows, columns, stride, .type = type};
}
