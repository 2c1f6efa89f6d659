/* The data seam: a count of samples, and any of them by index. */
#pragma once

#include "rpc/job/faults.h"
#include "rpc/proto/job.pb-c.h"

#include <stdbool.h>
#include <stdint.h>

/* What the model takes. */
struct sample_format {
    size_t inputs, outputs;
    bool has_classes; /* the target is one int32 below `outputs`; otherwise `outputs` floats */
};

static inline size_t sample_target_width(const struct sample_format *format)
{
    return format->has_classes ? 1 : format->outputs;
}

struct source {
    size_t samples;
    void (*read)(const struct source *source, size_t index, float *inputs, void *target);
    void (*prefetch)(const struct source *source, size_t index);
    uint64_t (*digest)(const struct source *source); /* differs if the samples do */
    void (*close)(struct source *source);
};

struct source_request {
    const struct sample_format *format; /* NULL if the model is at fault: check only the files themselves */
    bool scan;                          /* also look for NaN, in files up to SOURCE_MOST_SCANNED_BYTES */
    struct faults *faults;
};

#define SOURCE_MOST_SCANNED_BYTES ((size_t)1 << 30)

/* A file of inputs and a file of targets. NULL after blaming `key` or a key within it. */
struct source *source_open_arrays(const SourceSpec *spec, const char *key,
                                  const struct source_request *request);
