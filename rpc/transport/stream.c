/* gRPC allows one read and one write at a time, so writes queue here. A stream is freed when its
 * last operation completes, and one of them, `ending`, lasts as long as the call. */
#include "rpc/transport/internal.h"

#include "base/memory.h"
#include "rpc/proto/message.h"

#include <assert.h>
#include <grpc/byte_buffer.h>
#include <grpc/byte_buffer_reader.h>
#include <grpc/support/alloc.h>
#include <stdio.h>
#include <stdlib.h>

struct outgoing {
    struct outgoing *next;
    grpc_byte_buffer *buffer;
};

struct stream {
    struct stream *next, **link;
    struct loop *loop;
    struct channel *channel; /* a client's */
    grpc_call *call;
    bool is_server;
    struct principal principal;
    const ProtobufCMessageDescriptor *incoming;
    struct stream_handler handler;
    void *context;

    struct completion opening, reading, writing, ending, resuming;
    int pending; /* of those, and one more while it is paused */

    grpc_byte_buffer *received;
    void *delivered; /* the message that the handler has been lent */
    bool is_paused, is_read_due, is_checked;

    struct outgoing *first, **last; /* `first` is the one being written */
    size_t backlog;
    bool is_writing, is_finishing, is_finished;

    grpc_metadata sent_headers[2]; /* the release, and on a client the token */
    char *mismatch;                /* if the server is of another release */
    grpc_metadata_array headers, trailers;
    grpc_status_code code;
    grpc_slice details;
    int cancelled;
};

static const grpc_status_code codes[] = {
    [STATUS_OK] = GRPC_STATUS_OK,
    [STATUS_INVALID] = GRPC_STATUS_INVALID_ARGUMENT,
    [STATUS_FAILED] = GRPC_STATUS_UNKNOWN,
    [STATUS_NO_MEMORY] = GRPC_STATUS_RESOURCE_EXHAUSTED,
    [STATUS_BROKEN] = GRPC_STATUS_UNAVAILABLE,
    [STATUS_INTERRUPTED] = GRPC_STATUS_ABORTED,
    [STATUS_UNANIMOUS] = GRPC_STATUS_FAILED_PRECONDITION,
};

static enum status status_of(grpc_status_code code)
{
    for (size_t status = 0; status < COUNT_OF(codes); status++)
        if (codes[status] == code)
            return (enum status)status;
    return STATUS_FAILED;
}

static void start(struct stream *stream, struct completion *completion, const grpc_op *ops, size_t count)
{
    if (!loop_queue(stream->loop))
        return;

    grpc_call_error error = grpc_call_start_batch(stream->call, ops, count, completion, NULL);
    assert(error == GRPC_CALL_OK);
    stream->pending += error == GRPC_CALL_OK;
}

static void drop_first(struct stream *stream)
{
    struct outgoing *first = stream->first;
    stream->first = first->next;
    if (!stream->first)
        stream->last = &stream->first;
    stream->backlog--;
    grpc_byte_buffer_destroy(first->buffer);
    free(first);
}

static void report_closed(struct stream *stream)
{
    enum status status = stream->cancelled   ? STATUS_BROKEN
                         : stream->is_server ? STATUS_OK
                                             : status_of(stream->code);
    char *why = grpc_slice_to_c_string(stream->details);
    if (stream->handler.closed)
        stream->handler.closed(stream->context, stream->mismatch ? STATUS_FAILED : status,
                               stream->mismatch ? stream->mismatch : why);
    gpr_free(why);
}

/* Every completion ends here. */
static void settle(struct stream *stream)
{
    if (--stream->pending > 0)
        return;

    stream->is_finishing = stream->is_finished = true;
    *stream->link = stream->next;
    if (stream->next)
        stream->next->link = stream->link;
    report_closed(stream);

    while (stream->first)
        drop_first(stream);
    free(stream->mismatch);
    grpc_slice_unref(stream->sent_headers[1].value);
    grpc_slice_unref(stream->details);
    grpc_metadata_array_destroy(&stream->headers);
    grpc_metadata_array_destroy(&stream->trailers);
    grpc_call_unref(stream->call);
    channel_destroy(stream->channel);
    free(stream);
}

static void write_next(struct stream *stream)
{
    if (stream->is_writing || stream->is_finished || (!stream->first && !stream->is_finishing))
        return;

    grpc_op op = {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    if (stream->first) {
        op = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = stream->first->buffer};
    } else if (stream->is_server) {
        op = (grpc_op){
            .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
            .data.send_status_from_server = {.status = stream->code, .status_details = &stream->details}};
    }
    stream->is_writing = true;
    stream->is_finished = !stream->first;
    start(stream, &stream->writing, &op, 1);
}

static void written(struct completion *completion, bool ok)
{
    struct stream *stream = CONTAINER_OF(completion, struct stream, writing);
    stream->is_writing = false;
    if (stream->first)
        drop_first(stream);
    if (!ok) /* the call is over, as `ending` will say */
        stream->is_finishing = stream->is_finished = true;

    write_next(stream);
    if (!stream->is_writing && !stream->is_finishing && stream->handler.drained)
        stream->handler.drained(stream->context);
    settle(stream);
}

static void read_next(struct stream *stream)
{
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &stream->received};
    start(stream, &stream->reading, &op, 1);
}

static void *decode(struct stream *stream)
{
    grpc_byte_buffer_reader reader;
    if (!grpc_byte_buffer_reader_init(&reader, stream->received))
        return NULL;

    grpc_slice slice = grpc_byte_buffer_reader_readall(&reader);
    void *message = message_unpack(
        stream->incoming, (ProtobufCBinaryData){GRPC_SLICE_LENGTH(slice), GRPC_SLICE_START_PTR(slice)});
    grpc_slice_unref(slice);
    grpc_byte_buffer_reader_destroy(&reader);
    return message;
}

char *headers_check_release(const grpc_metadata_array *headers, const char *peer, const char *self)
{
    char theirs[48] = "an earlier release";
    for (size_t i = 0; i < headers->count; i++) {
        grpc_slice value = headers->metadata[i].value;
        if (grpc_slice_str_cmp(headers->metadata[i].key, RELEASE_HEADER) != 0)
            continue;
        if (grpc_slice_str_cmp(value, RELEASE) == 0)
            return NULL;
        snprintf(theirs, sizeof theirs, "release %.*s", (int)GRPC_SLICE_LENGTH(value),
                 GRPC_SLICE_START_PTR(value));
    }
    return string_format("%s runs %s of troupe, and %s release " RELEASE
                         "; a cluster's scheduler, nodes, clients and "
                         "Python packages must be of one release",
                         peer, theirs, self);
}

/* A server of this release refuses a client of another, but the first release did not. A call that was never
 * answered has no headers either, so only one with a message is checked. */
static bool is_from_our_release(struct stream *stream)
{
    if (!stream->is_server && !stream->is_checked)
        stream->mismatch = headers_check_release(&stream->headers, "the server", "this program");
    stream->is_checked = true;
    return !stream->mismatch;
}

static void deliver(struct completion *completion, bool ok)
{
    (void)ok;
    struct stream *stream = CONTAINER_OF(completion, struct stream, reading);
    if (stream->received) {
        stream->delivered = decode(stream);
        grpc_byte_buffer_destroy(stream->received);
        stream->received = NULL;

        if (!is_from_our_release(stream) || !stream->delivered)
            grpc_call_cancel_with_status(stream->call, GRPC_STATUS_INTERNAL, "a malformed message", NULL);
        else if (stream->handler.message && !(stream->is_server && stream->is_finishing))
            stream->handler.message(stream->context, stream->delivered);
        message_free(stream_keep_message(stream));

        stream->is_read_due = stream->is_paused;
        if (!stream->is_paused)
            read_next(stream);
    } else if (stream->handler.exhausted) {
        stream->handler.exhausted(stream->context);
    }
    settle(stream);
}

static void opened(struct completion *completion, bool ok)
{
    (void)ok;
    settle(CONTAINER_OF(completion, struct stream, opening));
}

static void ended(struct completion *completion, bool ok)
{
    (void)ok;
    settle(CONTAINER_OF(completion, struct stream, ending));
}

static void resumed(struct completion *completion, bool ok)
{
    (void)ok;
    settle(CONTAINER_OF(completion, struct stream, resuming));
}

static struct stream *stream_create(struct loop *loop, grpc_call *call,
                                    const ProtobufCMessageDescriptor *incoming)
{
    struct stream *stream = memory_new(1, sizeof *stream);
    stream->loop = loop;
    stream->call = call;
    stream->incoming = incoming;
    stream->last = &stream->first;
    stream->opening.done = opened;
    stream->reading.done = deliver;
    stream->writing.done = written;
    stream->ending.done = ended;
    stream->resuming.done = resumed;
    stream->sent_headers[0].key = grpc_slice_from_static_string(RELEASE_HEADER);
    stream->sent_headers[0].value = grpc_slice_from_static_string(RELEASE);
    stream->sent_headers[1].value = stream->details = grpc_empty_slice();

    stream->link = loop_streams(loop);
    stream->next = *stream->link;
    if (stream->next)
        stream->next->link = &stream->next;
    *stream->link = stream;
    return stream;
}

struct stream *stream_start_client(struct loop *loop, struct channel *channel, grpc_call *call,
                                   grpc_slice authorization, const ProtobufCMessageDescriptor *incoming)
{
    struct stream *stream = stream_create(loop, call, incoming);
    stream->channel = channel;
    stream->sent_headers[1].key = grpc_slice_from_static_string(TOKEN_HEADER);
    stream->sent_headers[1].value = authorization;

    grpc_op opening[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA,
         .data.send_initial_metadata = {.count = 2, .metadata = stream->sent_headers}},
        {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&stream->headers}},
    };
    grpc_op ending = {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                      .data.recv_status_on_client = {.trailing_metadata = &stream->trailers,
                                                     .status = &stream->code,
                                                     .status_details = &stream->details}};
    start(stream, &stream->opening, opening, COUNT_OF(opening));
    start(stream, &stream->ending, &ending, 1);
    read_next(stream);
    return stream;
}

struct stream *stream_start_server(struct loop *loop, grpc_call *call,
                                   const ProtobufCMessageDescriptor *incoming, struct principal principal)
{
    struct stream *stream = stream_create(loop, call, incoming);
    stream->is_server = true;
    stream->principal = principal;

    grpc_op opening = {.op = GRPC_OP_SEND_INITIAL_METADATA,
                       .data.send_initial_metadata = {.count = 1, .metadata = stream->sent_headers}};
    grpc_op ending = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER, .data.recv_close_on_server = {&stream->cancelled}};
    start(stream, &stream->opening, &opening, 1);
    start(stream, &stream->ending, &ending, 1);
    read_next(stream);
    return stream;
}

struct principal stream_principal(const struct stream *stream)
{
    return stream->principal;
}

void stream_handle(struct stream *stream, const struct stream_handler *handler, void *context)
{
    stream->handler = handler ? *handler : (struct stream_handler){0};
    stream->context = context;
}

void *stream_keep_message(struct stream *stream)
{
    void *message = stream->delivered;
    stream->delivered = NULL;
    return message;
}

void stream_pause(struct stream *stream)
{
    stream->pending += !stream->is_paused;
    stream->is_paused = true;
}

/* An operation takes the pause's place, if only an empty one, so that `closed` is never called from here. */
void stream_resume(struct stream *stream)
{
    if (!stream->is_paused)
        return;

    if (stream->is_read_due)
        read_next(stream);
    else
        start(stream, &stream->resuming, NULL, 0);
    stream->is_paused = stream->is_read_due = false;
    stream->pending--;
}

bool stream_is_paused(const struct stream *stream)
{
    return stream->is_paused;
}

static void enqueue(struct stream *stream, grpc_slice slice)
{
    if (!stream->is_finishing) {
        struct outgoing *outgoing = memory_new(1, sizeof *outgoing);
        outgoing->buffer = grpc_raw_byte_buffer_create(&slice, 1);
        *stream->last = outgoing;
        stream->last = &outgoing->next;
        stream->backlog++;
        write_next(stream);
    }
    grpc_slice_unref(slice);
}

void stream_send(struct stream *stream, const void *message)
{
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    enqueue(stream, slice);
}

void stream_send_packed(struct stream *stream, const struct text *packed)
{
    enqueue(stream, grpc_slice_from_copied_buffer(text_string(packed), packed->length));
}

size_t stream_backlog(const struct stream *stream)
{
    return stream->backlog;
}

void stream_finish(struct stream *stream, enum status status, const char *why)
{
    if (stream->is_finishing)
        return;

    if (stream->is_server) {
        stream->code = codes[status];
        stream->details = grpc_slice_from_copied_string(why);
    }
    stream->is_finishing = true;
    write_next(stream);
}

bool streams_include_server(const struct stream *first)
{
    while (first && !first->is_server)
        first = first->next;
    return first != NULL;
}

void stream_abandon(struct stream *stream)
{
    stream_handle(stream, NULL, NULL);
    grpc_call_cancel(stream->call, NULL);
}

void streams_revoke(struct stream *first, uint32_t owner, const char *why)
{
    for (struct stream *stream = first; stream; stream = stream->next)
        if (stream->is_server && stream->principal.owner == owner && !stream->principal.job)
            grpc_call_cancel_with_status(stream->call, GRPC_STATUS_UNAUTHENTICATED, why, NULL);
}

void streams_cancel_all(struct stream *first)
{
    for (struct stream *stream = first; stream; stream = stream->next)
        stream_abandon(stream);
}
