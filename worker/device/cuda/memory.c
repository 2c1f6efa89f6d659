/* Allocates the GPU's memory, and keeps count of it. */
#include "worker/device/cuda/cuda.h"

#include "base/memory.h"
#include "base/numbers.h"

void cuda_zero(struct device *device, void *memory, size_t bytes)
{
    struct cuda *cuda = cuda_of(device);
    cuda_check(cuda, cudaMemsetAsync(memory, 0, bytes, cuda->compute), "zero memory");
}

static enum status out_of_memory(const struct cuda *cuda, size_t bytes, struct error *err)
{
    size_t free_bytes = 0, total = 0;
    cudaGetLastError(); /* clears it */
    cudaMemGetInfo(&free_bytes, &total);
    return error_set(err, STATUS_NO_MEMORY,
                     "%s is out of memory: %zu bytes (%s) are wanted, and %zu (%s) of %s are free",
                     cuda->device.name, bytes, format_bytes(bytes).string, free_bytes,
                     format_bytes(free_bytes).string, format_bytes(total).string);
}

enum status cuda_allocate(struct device *device, size_t bytes, void **out, struct error *err)
{
    struct cuda *cuda = cuda_of(device);
    bytes += bytes == 0;
    cudaError_t result = cudaMalloc(out, bytes);
    if (result == cudaErrorMemoryAllocation)
        return out_of_memory(cuda, bytes, err);

    if (cuda_check(cuda, result, "allocate memory")) {
        *APPEND(cuda->blocks, cuda->block_count) = (struct cuda_block){*out, bytes};
        cuda->bytes_held += bytes;
        cuda->peak_bytes = size_max(cuda->peak_bytes, cuda->bytes_held);
        cuda_zero(device, *out, bytes);
    }
    return cuda_status(cuda, err);
}

void cuda_release(struct device *device, void *memory)
{
    struct cuda *cuda = cuda_of(device);
    struct cuda_block *block = cuda->blocks;
    while (block->memory != memory)
        block++;

    struct error reported_later;
    copy_stream_download(device, NULL, NULL, 0, &reported_later);
    cudaFree(memory);
    cuda->bytes_held -= block->bytes;
    *block = cuda->blocks[--cuda->block_count];
}

size_t cuda_peak_memory(struct device *device)
{
    return cuda_of(device)->peak_bytes;
}

troupe_matrix cuda_workspace(struct cuda *cuda, size_t index, size_t rows, size_t columns, uint32_t type)
{
    enum { TENSOR_CORE_ALIGNMENT = 8 };
    struct cuda_block *space = &cuda->workspaces[index];
    size_t stride = round_up(columns, TENSOR_CORE_ALIGNMENT), bytes = rows * stride * type_size(type);
    if (bytes > space->bytes && cuda->status == STATUS_OK) {
        struct error err;
        if (space->memory)
            cuda_release(&cuda->device, space->memory);
        *space = (struct cuda_block){0};
        enum status status = cuda_allocate(&cuda->device, bytes, &space->memory, &err);
        space->bytes = status == STATUS_OK ? bytes : 0;
        if (status == STATUS_NO_MEMORY)
            cuda->status = error_set(&cuda->failure, status,
                                     "%s; a smaller trainer.micro_batch_size would help", err.message);
    }
    return (troupe_matrix){space->memory, rows, columns, stride, .type = type};
}
