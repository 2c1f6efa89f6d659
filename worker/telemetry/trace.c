#include "worker/telemetry/trace.h"

#include "base/clock.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <unistd.h>

/* A worker that is killed takes what it has not flushed with it. */
enum { MAX_SPANS = 1000000, FLUSH_NANOSECONDS = 100000000 };

/* Process ids can be the same on two nodes. */
static unsigned track_of(const struct trace *trace)
{
    return actor_worker(trace->actor) + 1;
}

void trace_begin(struct trace *trace, struct actor *actor, size_t rank)
{
    trace->actor = actor;
    trace->rank = rank;
    if (!trace->to_unix)
        trace->to_unix = clock_unix_microseconds() * 1000 - clock_nanoseconds();
    text_printf(&trace->lines,
                "{\"name\": \"process_name\", \"ph\": \"M\", \"pid\": %u, \"tid\": %u, "
                "\"args\": {\"name\": \"rank %zu (pid %d)\"}}\n",
                track_of(trace), track_of(trace), rank, getpid());
}

void trace_add(struct trace *trace, const char *name, int64_t step, int64_t begin, int64_t end)
{
    if (trace->spans > MAX_SPANS)
        return;

    int64_t from = (begin + trace->to_unix) / 1000, to = (end + trace->to_unix) / 1000;
    text_printf(&trace->lines,
                "{\"name\": \"%s\", \"ph\": \"X\", \"pid\": %u, \"tid\": %u, \"ts\": %" PRId64
                ", \"dur\": %" PRId64 ", \"args\": {\"step\": %" PRId64 ", \"rank\": %zu}}\n",
                trace->spans++ < MAX_SPANS ? name : "the trace is full", track_of(trace), track_of(trace),
                from, to - from, step, trace->rank);
    if (end - trace->flushed > FLUSH_NANOSECONDS)
        trace_flush(trace);
}

void trace_flush(struct trace *trace)
{
    if (trace->lines.length == 0)
        return;

    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = OUTPUT_TRACE "/" OUTPUT_TRACE_LINES;
    chunk.data = message_bytes(&trace->lines);
    chunk.is_appended = chunk.last = true;
    actor_send_file(trace->actor, &chunk);
    text_free(&trace->lines);
    trace->flushed = clock_nanoseconds();
}
