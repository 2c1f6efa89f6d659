/* Allocation for bookkeeping. These abort when memory runs out, as gRPC beneath us does.
 * Tensors and data sets, whose size the user chooses, use pages_map and fail with an error. */
#pragma once

#include "base/error.h"

#include <stddef.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* Adds a zeroed element to a heap array that only this macro has grown, and yields its address.
 * Earlier elements may move. */
#define APPEND(array, count) \
    ((array) = memory_grow(array, count, sizeof(__typeof__(*(array)))), &(array)[(count)++])

/* Returns `memory`, which a library has allocated, or aborts if it is NULL. */
void *memory_require(void *memory) __attribute__((returns_nonnull));

/* The caller frees each result with free(). */
void *memory_new(size_t count, size_t size) __attribute__((returns_nonnull)); /* zeroed */
void *memory_resize(void *memory, size_t size) __attribute__((returns_nonnull));
void *memory_grow(void *array, size_t count, size_t size) __attribute__((returns_nonnull));
char *string_copy(const char *string) __attribute__((returns_nonnull));
char *string_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));

/* Zeroed pages straight from the kernel, which gets them back at pages_unmap. */
enum status pages_map(size_t bytes, void **out, struct error *err);

/* Accepts NULL. */
void pages_unmap(void *pages, size_t bytes);
