/* A call to the scheduler that is made again whenever it breaks, and that loses nothing meanwhile: what is
 * sent with reliable_stream_send is numbered, and kept until it is acknowledged. So the scheduler may get it
 * twice. */
#pragma once

#include "rpc/transport/channel.h"

struct reliable_stream;

struct reliable_stream_settings {
    const char *method;

    /* How long the scheduler may be unreachable: before its first answer, and after. */
    int64_t first_timeout_ms, timeout_ms;

    /* Sends what must come first on each connection. The other three may be NULL. */
    void (*send_hello)(void *context, struct stream *stream);
    void (*message)(void *context, const void *message);
    void (*broke)(void *context, const char *why); /* it had been up */

    /* The scheduler has ended the call, or has been unreachable for too long (STATUS_BROKEN). */
    void (*ended)(void *context, enum status status, const char *why);
    void *context;

    bool never_restarts; /* so a refused connection ends it at once */
};

/* Borrows `contact`. */
struct reliable_stream *reliable_stream_open(struct loop *loop, const struct contact *contact,
                                             const struct reliable_stream_settings *settings);

/* Accepts NULL. */
void reliable_stream_close(struct reliable_stream *reliable);

/* Takes what `packed` holds. Returns its number. */
uint64_t reliable_stream_send(struct reliable_stream *reliable, struct text *packed);
void reliable_stream_acknowledge(struct reliable_stream *reliable, uint64_t number);

/* For a heartbeat: sends the message now, or drops it. */
void reliable_stream_try(struct reliable_stream *reliable, const void *message);

/* Takes the connection for broken, if it is up, and makes another. */
void reliable_stream_reconnect(struct reliable_stream *reliable, const char *why);

bool reliable_stream_is_up(const struct reliable_stream *reliable);
size_t reliable_stream_backlog(const struct reliable_stream *reliable); /* bytes that are not acknowledged */
