/* Integer arithmetic that many parts share. */
#pragma once

#include <stddef.h>

static inline size_t size_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t size_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

static inline size_t divide_up(size_t count, size_t divisor)
{
    return count / divisor + (count % divisor != 0);
}

static inline size_t round_up(size_t count, size_t multiple)
{
    return divide_up(count, multiple) * multiple;
}

struct range {
    size_t first, count;
};

/* Part `part` of `count` things cut as evenly as possible. The larger parts come first. */
static inline struct range range_split(size_t count, size_t part, size_t parts)
{
    size_t each = count / parts, extra = count % parts;
    return (struct range){part * each + size_min(part, extra), each + (part < extra)};
}

static inline struct range range_overlap(struct range a, struct range b)
{
    size_t first = size_max(a.first, b.first), end = size_min(a.first + a.count, b.first + b.count);
    return (struct range){first, end > first ? end - first : 0};
}
