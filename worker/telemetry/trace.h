/* A worker's phases as Chrome trace events, one a line, appended to a file of the results. Training thread
 * only. */
#pragma once

#include "worker/actor/actor.h"

/* A zeroed one is off. */
struct trace {
    struct actor *actor;
    size_t rank, spans;
    int64_t to_unix, flushed; /* in nanoseconds, on the monotonic clock */
    struct text lines;
};

/* In each generation. */
void trace_begin(struct trace *trace, struct actor *actor, size_t rank);

void trace_add(struct trace *trace, const char *name, int64_t step, int64_t begin, int64_t end);
void trace_flush(struct trace *trace);
