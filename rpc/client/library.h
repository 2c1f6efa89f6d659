/* The implementation of <troupe/cluster.h>. */
#pragma once

#include "rpc/client/actors.h"
#include "rpc/transport/reliable_stream.h"

struct library {
    troupe_cluster handle;
    struct client client;
    struct proxy_table proxy_table;
    uint64_t identity;
    struct reliable_stream *lease; /* open once the client has an actor or a group */
    bool is_borrowed;              /* an actor's, which troupe_disconnect leaves alone */
};

/* Both need the lock of the loop, which must have a thread that runs it. Closing does not destroy the
 * loop. */
void library_open(struct library *library, struct loop *loop, const struct contact *contact);
void library_close(struct library *library);

/* From now on, what is submitted with `identity` as its lease lasts as long as the library is open. */
void library_hold_lease(struct library *library);

/* Of a group, or of an actor that has yet to be given its class. The caller calls message_free. */
Submission *submission_of_seats(JobKind kind, const troupe_group_spec *seats, int32_t max_restarts);
