/* Device memory is accessible only while streams run, and each allocation ends at a page
 * that never is. */
#include "tests/gpu/sim/sim.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <sys/mman.h>

namespace
{

constexpr size_t PAGE = 4096, ALIGNMENT = 256;

using ranges = std::map<uintptr_t, size_t>;
ranges device, pinned, mapped; /* the last are pinned too, and the device may use them as its own */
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
    mprotect(page_of(block.first), block.first % PAGE + block.second,
             sim::is_eager() ? PROT_READ | PROT_WRITE : access);
}

size_t capacity()
{
    return static_cast<size_t>(sim::setting("SIM_MEMORY", (sim::is_dry() ? 80L : 4L) << 30));
}

bool is_on_device(const void *pointer, size_t bytes)
{
    return sim::is_eager() || holds(device, pointer, bytes) || holds(mapped, pointer, bytes);
}

/* Small ones are made even in a dry run, since they carry the ballots. */
void enqueue_transfer(cudaStream_t stream, size_t bytes, const std::function<void()> &transfer)
{
    constexpr size_t MAX_DRY_BYTES = 64 << 10;
    sim::await_room(stream);
    sim::append(stream, [=] {
        if (!sim::is_dry() || bytes <= MAX_DRY_BYTES)
            transfer();
        return true;
    });
}

} // namespace

void sim::unlock_memory(bool is_unlocked)
{
    for (const auto &block : device)
        protect(block, is_unlocked ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void sim::require_device(const void *pointer, size_t bytes, const char *what)
{
    if (bytes > 0 && !is_on_device(pointer, bytes))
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
    if (cudaError_t error = sim::begin_call())
        return error;
    if (size > capacity() - bytes_held)
        return cudaErrorMemoryAllocation;

    size_t padded = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT, pages = (padded + PAGE - 1) / PAGE * PAGE;
    auto *mapping = static_cast<char *>(
        mmap(nullptr, pages + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    madvise(mapping, pages, MADV_HUGEPAGE); /* so that mprotect has few pages to walk */
    *devPtr = mapping + pages - padded;     /* against the guard page */

    const auto &block = *device.emplace(reinterpret_cast<uintptr_t>(*devPtr), size).first;
    protect(block, PROT_READ | PROT_WRITE);
    memset(*devPtr, 0xFF, sim::is_dry() ? 0 : size); /* NaNs */
    protect(block, PROT_NONE);
    bytes_held += size;
    sim::counts.peak = std::max(sim::counts.peak, bytes_held);
    sim::counts.allocations++;
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    if (cudaError_t error = sim::synchronize_device())
        return error;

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

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    if (cudaError_t error = sim::begin_call())
        return error;

    *pHost = calloc(1, size);
    pinned[reinterpret_cast<uintptr_t>(*pHost)] = size;
    if (flags & cudaHostAllocMapped) {
        mapped[reinterpret_cast<uintptr_t>(*pHost)] = size;
        sim::counts.parked += size;
    }
    sim::counts.allocations++;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *ptr)
{
    cudaError_t result = ptr ? sim::synchronize_device() : cudaSuccess;
    pinned.erase(reinterpret_cast<uintptr_t>(ptr));
    mapped.erase(reinterpret_cast<uintptr_t>(ptr));
    free(ptr);
    return result;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    if (cudaError_t error = sim::begin_call())
        return error;

    if (!holds(pinned, devPtr, count))
        sim::require_device(devPtr, count, "cudaMemsetAsync's target");
    enqueue_transfer(stream, count, [=] { memset(devPtr, value, count); });
    return cudaSuccess;
}

/* Pageable memory would make the real call wait, so only pinned memory counts as the host's. */
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    if (cudaError_t error = sim::begin_call())
        return error;

    auto fits = [=](const void *end, cudaMemcpyKind if_on_host) {
        bool is_pinned = holds(pinned, end, count);
        bool is_device = !is_pinned && is_on_device(end, count);
        return kind == cudaMemcpyDefault ? is_pinned || is_device
               : kind == if_on_host      ? is_pinned
                                         : is_device;
    };
    if (!fits(dst, cudaMemcpyDeviceToHost) || !fits(src, cudaMemcpyHostToDevice))
        sim::die("cudaMemcpyAsync of kind %d between the wrong kinds of memory", kind);
    enqueue_transfer(stream, count, [=] { memcpy(dst, src, count); });
    return cudaSuccess;
}
