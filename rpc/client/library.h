/* What stands behind <troupe/cluster.h>. */
#pragma once

#include "rpc/client/actors.h"
#include "rpc/transport/reliable_stream.h"

struct library {
    troupe_cluster handle;
    struct client client;
    struct directory directory;
    uint64_t identity;
    struct reliable_stream *ownership; /* open from when it first owns something */
    bool is_borrowed;                  /* an actor's, which troupe_disconnect leaves alone */
};

/* Each needs the lock of the loop, which has an attendant. Closing leaves the loop. */
void library_open(struct library *library, struct loop *loop, const struct contact *contact);
void library_close(struct library *library);
