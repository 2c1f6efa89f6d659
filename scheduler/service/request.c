#include "scheduler/service/request.h"

#include "base/memory.h"

#include <stdlib.h>

void call_finish(struct stream *stream, enum status status, const struct error *err)
{
    stream_finish(stream, status, status == STATUS_OK ? "" : err->message);
    stream_resume(stream);
}

void call_refuse_empty(struct stream *stream)
{
    stream_finish(stream, STATUS_INVALID, "the call carried no request");
}

enum status call_confirm(const struct scheduler *scheduler, struct stream *stream, const char *note,
                         struct error *err)
{
    if (scheduler->unstored.count > 0)
        return error_set(err, STATUS_FAILED, "it is being done, but a restart would forget it: %s",
                         scheduler->store_failure.message);

    Receipt receipt = RECEIPT__INIT;
    receipt.note = (char *)note;
    stream_send(stream, &receipt);
    return STATUS_OK;
}

struct request {
    struct scheduler *scheduler;
    struct stream *stream;
    const struct unary *unary;
};

static void serve(void *context, const void *message)
{
    struct request *request = context;
    struct error err;
    enum status status = request->unary->serve(request->scheduler, message, request->stream, &err);
    if (!stream_is_paused(request->stream))
        call_finish(request->stream, status, &err);
}

static void refuse_if_unasked(void *context)
{
    call_refuse_empty(((struct request *)context)->stream);
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    free(context);
}

void accept_unary(void *context, struct stream *stream, const void *detail)
{
    struct request *request = memory_new(1, sizeof *request);
    *request = (struct request){context, stream, detail};
    stream_handle(stream, &(struct stream_handler){serve, refuse_if_unasked, .closed = forget}, request);
}
