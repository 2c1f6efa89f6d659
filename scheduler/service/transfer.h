/* What the calls that bring files share. Each batch is written on an I/O thread while the stream is paused,
 * so a call has at most one batch in memory. */
#pragma once

#include "rpc/files/receiver.h"
#include "rpc/transport/stream.h"
#include "scheduler/state/state.h"

/* While the stream is paused, the last four fields belong to the I/O thread. */
struct transfer {
    struct scheduler *scheduler;
    struct stream *stream;
    bool is_over;

    FileBatch *batch; /* the latest */
    struct file_receiver receiver;
    enum status status;
    struct error err;
};

/* Makes a zeroed transfer the stream's handler's context. `troupe run` takes no files, so there it is
 * refused. The caller sets the receiver's `parent`. */
void transfer_accept(struct transfer *transfer, struct scheduler *scheduler, struct stream *stream,
                     const struct stream_handler *handler);

/* From the handler's `message`: keeps the batch, and pauses the stream. */
void transfer_hold_batch(struct transfer *transfer);

/* Ends the call with transfer->status. It is a loop_task. */
void transfer_finish(void *context);

/* Frees what it holds. */
void transfer_free(struct transfer *transfer);
