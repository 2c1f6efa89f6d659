/* Calls that come straight from clients. */
#include "rpc/proto/message.h"
#include "worker/actor/host.h"

#include <stdio.h>
#include <stdlib.h>

void caller_reply(struct caller *caller, ProtobufCBinaryData data, bool has_failed)
{
    Frame frame = FRAME__INIT;
    frame.data = data;
    frame.has_failed = has_failed;
    if (caller->framer.stream)
        framer_send(&caller->framer, frame);
}

static void take_calls(void *context, const void *message)
{
    struct caller *caller = context;
    const Frames *frames = message;
    for (size_t i = 0; i < frames->n_frames; i++) {
        const Frame *frame = frames->frames[i];
        struct text data;
        if (caller->framer.incoming.length + frame->data.len > FRAMES_MAX_BYTES) {
            stream_finish(caller->framer.stream, STATUS_INVALID, "an argument is over the limit");
            return;
        }
        if (!framer_take(&caller->framer, frame, &data))
            continue;

        if (frame->is_interrupt) {
            actor_interrupt(caller->actor, text_string(&data), data.length);
            text_free(&data);
        } else {
            actor_enqueue(caller->actor, caller, 0, frame->method, data);
        }
    }
}

static void flush(void *context)
{
    framer_flush(&((struct caller *)context)->framer);
}

static void take_close(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    framer_free(&((struct caller *)context)->framer);
    caller_release(context);
}

static void accept_caller(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct caller *caller = memory_new(1, sizeof *caller);
    *caller = (struct caller){context, {.stream = stream}, 1};
    stream_handle(stream,
                  &(struct stream_handler){.message = take_calls, .drained = flush, .closed = take_close},
                  caller);
}

enum status callers_listen(struct actor *actor, const ActorInit *init, struct text *address,
                           struct error *err)
{
    static const struct route routes[] = {{"Call", .accept = accept_caller}, {0}};
    struct contact contact = actor->settings->contact;
    snprintf(contact.token, sizeof contact.token, "%s", init->token);
    snprintf(contact.certificate, sizeof contact.certificate, "%s", init->certificate);
    enum status status =
        server_create_on_any_port(actor->loop, init->host, &contact, init->key, &actor_host__descriptor,
                                  routes, actor, &actor->server, err);
    if (status != STATUS_OK) {
        error_advise(err, "check its node's --advertise");
        return status;
    }

    text_printf(address, "%s", contact.address);
    return STATUS_OK;
}
