/* A call to the scheduler that is made again whenever it breaks, and that loses nothing meanwhile: what is
 * sent with line_send is numbered, and kept until it is acknowledged. So the scheduler may get it twice. */
#pragma once

#include "rpc/transport/channel.h"

struct line;

struct line_settings {
    const char *method;

    /* For how long the scheduler may be away, before it has first answered and after. */
    int64_t first_patience_ms, patience_ms;

    /* Sends what must come first on each connection. The other three may be NULL. */
    void (*greet)(void *context, struct stream *stream);
    void (*message)(void *context, const void *message);
    void (*broke)(void *context, const char *why); /* it had been up */

    /* The scheduler has ended the call, or has been away too long (STATUS_BROKEN). */
    void (*ended)(void *context, enum status status, const char *why);
    void *context;
};

/* Borrows `contact`. */
struct line *line_open(struct loop *loop, const struct contact *contact,
                       const struct line_settings *settings);

/* Accepts NULL. */
void line_close(struct line *line);

/* Takes what `packed` holds. Returns its number. */
uint64_t line_send(struct line *line, struct text *packed);
void line_acknowledge(struct line *line, uint64_t number);

/* For a heartbeat: sent now or never. */
void line_try(struct line *line, const void *message);

bool line_is_up(const struct line *line);
size_t line_backlog(const struct line *line); /* bytes that are not acknowledged */
