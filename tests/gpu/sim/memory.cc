/* Device memory is accessible only while streams run, and each allocation ends at a page
 * that never is. */
#include "tests/gpu/sim/sim.h"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sys/mman.h>

long sim::allocations;

namespace
{

constexpr size_t PAGE = 4096, ALIGNMENT = 256;

using ranges = std::map<uintptr_t, size_t>;
ranges device, pinned;
size_t bytes_held;

bool holds(const ranges &memory, const void *pointer, size_t bytes)
{
    auto address = reinterpret_cast<uintptr_t>(pointer);
    auto next = memory.upper_bound(address);
    return next != memory.begin() && address + bytes <= std::prev(next)->first + std::prev(next)->second;
}

void *page_of(uintptr_t address)
{
    return reinterpret_cast<void *>(address / PAGE * PAGE);
}

void protect(const ranges::value_type &block, int access)
{
    mprotect(page_of(block.first), block.first % PAGE + block.second, access);
}

size_t capacity()
{
    return static_cast<size_t>(sim::setting("SIM_MEMORY", 1L << 30));
}

} // namespace

void sim::unlock_memory(bool is_unlocked)
{
    for (const auto &block : device)
        protect(block, is_unlocked ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void sim::require_device(const void *pointer, size_t bytes, const char *what)
{
    if (bytes > 0 && !holds(device, pointer, bytes))
        die("%s is not in device memory", what);
}

/* A word that addresses mapped memory is a pointer: sizes and floats are nowhere near. */
void sim::require_no_host_pointer(const void *arguments, size_t bytes)
{
    for (size_t at = 0; at + sizeof(uintptr_t) <= bytes; at += sizeof(uintptr_t)) {
        uintptr_t word;
        memcpy(&word, static_cast<const char *>(arguments) + at, sizeof word);
        unsigned char is_resident;
        if (word >> 44 != 0 && word >> 47 == 0 && mincore(page_of(word), 1, &is_resident) == 0)
            require_device(reinterpret_cast<void *>(word), 1, "a kernel's argument");
    }
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    if (size > capacity() - bytes_held)
        return cudaErrorMemoryAllocation;

    size_t padded = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, pages = (padded + PAGE - 1) / PAGE * PAGE;
    auto *mapping =
        static_cast<char *>(mmap(nullptr, pages + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    madvise(mapping, pages, MADV_HUGEPAGE); /* so that mprotect has few pages to walk */
    *devPtr = mapping + pages - padded;     /* against the guard page */

    const auto &block = *device.emplace(reinterpret_cast<uintptr_t>(*devPtr), size).first;
    protect(block, PROT_READ | PROT_WRITE);
    memset(*devPtr, 0xFF, size); /* NaNs */
    protect(block, PROT_NONE);
    bytes_held += size;
    sim::allocations++;
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    auto block = device.find(reinterpret_cast<uintptr_t>(devPtr));
    if (block == device.end())
        sim::die("cudaFree of what cudaMalloc did not return");
    munmap(page_of(block->first), block->first % PAGE + block->second + PAGE);
    bytes_held -= block->second;
    device.erase(block);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    *total = capacity();
    *free = *total - bytes_held;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    *ptr = calloc(1, size);
    pinned[reinterpret_cast<uintptr_t>(*ptr)] = size;
    sim::allocations++;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *ptr)
{
    pinned.erase(reinterpret_cast<uintptr_t>(ptr));
    free(ptr);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    sim::require_device(devPtr, count, "cudaMemsetAsync's target");
    sim::enqueue(stream, [=] { return memset(devPtr, value, count) != nullptr; });
    return cudaSuccess;
}

/* Pageable memory would make the real call wait, so only pinned memory counts as the host's. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    if (!holds(kind == cudaMemcpyDeviceToHost ? pinned : device, dst, count) ||
        !holds(kind == cudaMemcpyHostToDevice ? pinned : device, src, count))
        sim::die("cudaMemcpyAsync of kind %d between the wrong kinds of memory", kind);
    sim::enqueue(stream, [=] { return memcpy(dst, src, count) != nullptr; });
    return cudaSuccess;
}
