#include "scheduler/service/submissions.h"

#include "rpc/proto/message.h"
#include "scheduler/service/admission.h"
#include "scheduler/service/request.h"

#include <stdlib.h>

struct submitter {
    struct scheduler *scheduler;
    struct stream *stream;
    struct text parts; /* which, one after another, read as one message */
};

static enum status answer(struct submitter *submitter, struct error *err)
{
    Submission *submission = message_unpack(&submission__descriptor, message_bytes(&submitter->parts));
    text_free(&submitter->parts);
    if (!submission)
        return error_set(err, STATUS_INVALID, "the submission is malformed");

    Receipt receipt = RECEIPT__INIT;
    bool is_a_persons = submission->kind == JOB_KIND__TRAINING || submission->kind == JOB_KIND__COMMAND;
    char *warning = is_a_persons ? scheduler_disk_warning(submitter->scheduler) : NULL;
    receipt.note = warning ? warning : receipt.note;
    enum status status = admit(submitter->scheduler, submission, &receipt, err);
    if (status == STATUS_OK)
        stream_send(submitter->stream, &receipt);
    free(receipt.missing);
    free(warning);
    return status;
}

static void take_part(void *context, const void *message)
{
    struct submitter *submitter = context;
    Submission part = *(const Submission *)message;
    part.has_more = false;
    message_pack(&part, &submitter->parts);
    if (((const Submission *)message)->has_more)
        return;

    struct error err;
    enum status status = answer(submitter, &err);
    call_finish(submitter->stream, status, &err);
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
