#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

void *memory_require(void *memory)
{
    if (!memory) {
        fputs("troupe: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *memory_new(size_t count, size_t size)
{
    return memory_require(calloc(count ? count : 1, size));
}

void *memory_resize(void *memory, size_t size)
{
    return memory_require(realloc(memory, size));
}

void *memory_grow(void *array, size_t count, size_t size)
{
    /* The capacity is not stored: it is at least the power of two at or above the count. */
    if ((count & (count - 1)) == 0)
        array = memory_resize(array, (count ? 2 * count : 1) * size);
    memset((char *)array + count * size, 0, size);
    return array;
}

char *string_copy(const char *string)
{
    return memory_require(strdup(string));
}

char *string_format(const char *format, ...)
{
    char *string = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&string, format, arguments);
    va_end(arguments);
    return memory_require(length < 0 ? NULL : string);
}

enum status pages_map(size_t bytes, void **out, struct error *err)
{
    void *pages = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return error_set_errno(err, STATUS_NO_MEMORY, "allocate %zu bytes", bytes);

    madvise(pages, bytes, MADV_HUGEPAGE); /* only a hint, which saves TLB misses */
    *out = pages;
    return STATUS_OK;
}

void pages_unmap(void *pages, size_t bytes)
{
    if (pages)
        munmap(pages, bytes ? bytes : 1);
}
