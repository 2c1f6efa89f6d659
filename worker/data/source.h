/* The interface to a source of data: a count of samples, and any of them by index. */
#pragma once

#include "rpc/job/diagnostics.h"
#include "rpc/proto/job.pb-c.h"
#include "worker/data/format/array.h"
#include "worker/data/mapped_files.h"
#include "worker/data/table/schema.h"

#include <stdbool.h>
#include <stdint.h>

/* What the model takes. */
struct sample_format {
    size_t inputs, outputs;
    bool has_classes; /* a target is an int32 below `outputs`; otherwise `outputs` floats */
    bool is_sequence; /* the inputs are int32 tokens, and each has a target */
};

/* The targets that one sample has, and so its rows in a pass. */
static inline size_t sample_rows(const struct sample_format *format)
{
    return format->is_sequence ? format->inputs : 1;
}

static inline size_t sample_target_width(const struct sample_format *format)
{
    return format->has_classes ? sample_rows(format) : format->outputs;
}

struct source {
    size_t samples;
    enum status (*read)(const struct source *source, size_t index, void *inputs, void *target,
                        struct error *err);
    void (*prefetch)(const struct source *source, size_t index);
    uint64_t (*digest)(const struct source *source, enum digest_part part); /* differs if the samples do */
    void (*close)(struct source *source);
};

struct source_request {
    const struct sample_format *format; /* NULL if the model has an error: check only the files */
    bool scan;                          /* also look for bad values now, and not only as they are read */
    bool is_training;
    struct diagnostics *diagnostics;
    const TableSpec *table;
    struct schema *schema;       /* shared by a job's tables; it outlives them */
    struct mapped_files *mapped; /* gets the files that stay mapped */
    struct table *first_table; /* kept open from tables_prepare on, so that it is unpacked and decoded once */
};

/* Each returns NULL after reporting an error at `key` or at a key within it. Without `y` or `label` every
 * target is 0. */
struct source *source_open_arrays(const SourceSpec *spec, const char *key,
                                  const struct source_request *request);
struct source *source_open_table(const SourceSpec *spec, const char *key,
                                 const struct source_request *request);
struct source *source_open_tokens(const SourceSpec *spec, const char *key,
                                  const struct source_request *request);

/* Call these before and after opening a list of sources, for the tables among them. They report errors at
 * `key` too. */
void tables_prepare(SourceSpec *const *specs, size_t count, const char *key, struct source_request *request);
void tables_finish(SourceSpec *const *specs, size_t count, const char *key, struct source_request *request);
