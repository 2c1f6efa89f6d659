#include "scheduler/service/submissions.h"

#include "rpc/proto/message.h"
#include "scheduler/service/admission.h"

#include <stdlib.h>

struct submitter {
    struct scheduler *scheduler;
    struct stream *stream;
    struct text parts; /* protobuf reads concatenated messages as one */
};

static void take_part(void *context, const void *message)
{
    struct submitter *submitter = context;
    Submission part = *(const Submission *)message;
    part.has_more = false;
    message_pack(&part, &submitter->parts);
    if (((const Submission *)message)->has_more)
        return;

    Submission *submission = message_unpack(&submission__descriptor, message_bytes(&submitter->parts));
    text_free(&submitter->parts);
    if (submission)
        admit(submitter->scheduler, submission, submitter->stream);
    else
        stream_finish(submitter->stream, STATUS_INVALID, "the submission is malformed");
}

static void refuse_if_unfinished(void *context)
{
    stream_finish(((struct submitter *)context)->stream, STATUS_INVALID, "the submission broke off");
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    text_free(&((struct submitter *)context)->parts);
    free(context);
}

void accept_submit(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct submitter *submitter = memory_new(1, sizeof *submitter);
    *submitter = (struct submitter){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){take_part, refuse_if_unfinished, .closed = forget},
                  submitter);
    stream_send(stream, &(Receipt)RECEIPT__INIT);
}
