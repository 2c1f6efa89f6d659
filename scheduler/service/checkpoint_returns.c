#include "scheduler/service/checkpoint_returns.h"

#include "base/memory.h"
#include "scheduler/service/reports.h"

#include <stdlib.h>

struct checkpoint_return {
    struct scheduler *scheduler;
    struct stream *stream;
    uint32_t job, worker;
};

static void take_report(void *context, const void *message)
{
    struct checkpoint_return *call = context;
    const ActorReport *report = message;
    if (report->kind_case == ACTOR_REPORT__KIND_HELLO && report->hello->actor) {
        call->job = report->hello->actor->job;
        call->worker = report->hello->actor->worker;
    }

    if (!worker_find(call->scheduler, call->job, call->worker))
        stream_finish(call->stream, STATUS_FAILED, "the job has gone on without that worker");
    else if (report->kind_case == ACTOR_REPORT__KIND_FILE ||
             report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT)
        report_enqueue_returned(call->scheduler, call->job, call->worker, call->stream);
}

static void confirm(void *context)
{
    const struct checkpoint_return *call = context;
    stream_send(call->stream, &(Receipt)RECEIPT__INIT);
    stream_finish(call->stream, STATUS_OK, "");
}

static void forget(void *context, enum status status, const char *why)
{
    (void)status, (void)why;
    free(context);
}

void accept_returned_checkpoint(void *context, struct stream *stream, const void *detail)
{
    (void)detail;
    struct checkpoint_return *call = memory_new(1, sizeof *call);
    *call = (struct checkpoint_return){context, .stream = stream};
    stream_handle(stream, &(struct stream_handler){take_report, confirm, .closed = forget}, call);
}
