/* Calls that carry one request. `context` is the scheduler, here and in every accept_ function. */
#pragma once

#include "rpc/transport/stream.h"
#include "scheduler/state/state.h"

/* A route's `detail`. The call ends with the status that `serve` returns, unless that has paused the
 * stream: then it calls call_finish itself, later. */
struct unary {
    enum status (*serve)(struct scheduler *scheduler, const void *request, struct stream *stream,
                         struct error *err);
};

void accept_unary(void *context, struct stream *stream, const void *detail);

/* Ends a call of any kind, paused or not. `err` is read only after a failure. */
void call_finish(struct stream *stream, enum status status, const struct error *err);

/* Sends a receipt, unless what has been decided is not stored yet. */
enum status call_confirm(const struct scheduler *scheduler, struct stream *stream, const char *note,
                         struct error *err);

/* Ends one that should have carried a request, and did not. */
void call_refuse_empty(struct stream *stream);
