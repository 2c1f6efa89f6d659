#include "cli/arrays.h"

#include "rpc/job/job.h"
#include "rpc/proto/message.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define NUMBER "+([0-9])"
#define RANGE NUMBER "?(-" NUMBER "?(:" NUMBER "))"

enum { MAX_INDEX = INT32_MAX, MAX_RANGE_BYTES = 40 };

static enum status refuse(const char *text, struct error *err)
{
    return error_set(err, STATUS_INVALID,
                     "--array: expected indices such as 0-9, 1,5,7, 0-90:10 or 0-9%%2, found %s",
                     format_quoted(text).string);
}

static enum status add_range(ArraySpec *array, const char *range, struct error *err)
{
    if (strlen(range) > MAX_RANGE_BYTES || fnmatch(RANGE, range, FNM_EXTMATCH) != 0)
        return refuse(range, err);

    char *rest;
    long long first = strtoll(range, &rest, 10), last = *rest ? strtoll(rest + 1, &rest, 10) : first;
    long long step = *rest ? strtoll(rest + 1, NULL, 10) : 1;
    if (first > last || last > MAX_INDEX || step < 1 || step > MAX_INDEX)
        return error_set(err, STATUS_INVALID, "--array: %s must rise, by 1 or more, to at most %d", range,
                         MAX_INDEX);
    if ((last - first) / step >= JOB_MAX_ARRAY - (long long)array->n_indices)
        return error_set(err, STATUS_INVALID, "--array: it may have up to %d jobs", JOB_MAX_ARRAY);

    for (long long index = first; index <= last; index += step)
        *APPEND(array->indices, array->n_indices) = (uint32_t)index;
    return STATUS_OK;
}

static enum status check_distinct(const ArraySpec *array, struct error *err)
{
    for (size_t i = 0; i < array->n_indices; i++)
        for (size_t j = 0; j < i; j++)
            if (array->indices[i] == array->indices[j])
                return error_set(err, STATUS_INVALID, "--array: it has the index %u twice",
                                 array->indices[i]);
    return STATUS_OK;
}

enum status job_array_parse(const char *text, ArraySpec **out, struct error *err)
{
    ArraySpec *array = *out = message_create(&array_spec__descriptor);
    char *copy = string_copy(text), *limit = copy, *ranges = strsep(&limit, "%");
    enum status status =
        limit && fnmatch("[1-9]*([0-9])", limit, FNM_EXTMATCH) != 0 ? refuse(text, err) : STATUS_OK;
    if (status == STATUS_OK && limit && strtoll(limit, NULL, 10) < JOB_MAX_ARRAY)
        array->max_running = (uint32_t)strtoll(limit, NULL, 10);

    for (const char *range; status == STATUS_OK && (range = strsep(&ranges, ","));)
        status = add_range(array, range, err);
    free(copy);
    return status == STATUS_OK ? check_distinct(array, err) : status;
}
