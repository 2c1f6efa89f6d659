/* The scheduler's end of the reliable stream that a node or an actor keeps open. */
#pragma once

#include "rpc/transport/loop.h"
#include "rpc/transport/stream.h"

/* Its stream's handler owns it, and frees it when the stream closes. A node or a worker points to it only
 * while it is attached. It is cut when that is gone, or has connected again. */
struct link {
    struct scheduler *scheduler;
    struct stream *stream;
    enum { LINK_NEW, LINK_ATTACHED, LINK_CUT } state;
    uint32_t node, job, worker;
    int64_t heartbeat_at;     /* of its latest, by the real clock; 0 before the first */
    struct timer pause_timer; /* runs while an actor's stream is paused */
};

/* Ends the stream with that status, and sets *link to NULL. Accepts NULL there. */
void link_cut(struct link **link, enum status status, const char *why);
