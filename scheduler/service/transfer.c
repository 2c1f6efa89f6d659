#include "scheduler/service/transfer.h"

#include "rpc/proto/message.h"
#include "scheduler/service/request.h"

void transfer_accept(struct transfer *transfer, struct scheduler *scheduler, struct stream *stream,
                     const struct stream_handler *handler)
{
    transfer->scheduler = scheduler;
    transfer->stream = stream;
    transfer->receiver = (struct file_receiver){.spares_room = true, .context = transfer};
    stream_handle(stream, handler, transfer);
    if (scheduler->private_results) {
        transfer->status = error_set(&transfer->err, STATUS_INVALID, "`troupe run` takes no files");
        transfer_finish(transfer);
    }
}

void transfer_hold_batch(struct transfer *transfer)
{
    message_free(transfer->batch);
    transfer->batch = stream_keep_message(transfer->stream);
    stream_pause(transfer->stream);
}

void transfer_finish(void *context)
{
    struct transfer *transfer = context;
    if (transfer->status != STATUS_OK)
        scheduler_add_disk_warning(transfer->scheduler, &transfer->err);
    transfer->is_over = true;
    call_finish(transfer->stream, transfer->status, &transfer->err);
}

void transfer_free(struct transfer *transfer)
{
    receiver_free(&transfer->receiver);
    message_free(transfer->batch);
}
