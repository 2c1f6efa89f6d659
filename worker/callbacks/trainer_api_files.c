/* Answers the calls that <troupe/trainer.h> lists under "Keeping": a callback's state, and its files. */
#include "rpc/job/outputs.h"
#include "worker/callbacks/hook_call.h"
#include "worker/model/weights.h"

enum { MAX_STATE_BYTES = 64 << 20 };

static void save_state(troupe_trainer *handle, const void *bytes, size_t size)
{
    struct hook_call *call = hook_call_of(handle);
    if (call->hook != TROUPE_ID_on_save_checkpoint)
        call_result_fail(&call->result, "troupe_save_state is for on_save_checkpoint");
    else if (size > MAX_STATE_BYTES - call->saved.length)
        call_result_fail(&call->result, "its state is over the limit of %s",
                         format_bytes(MAX_STATE_BYTES).string);
    else
        text_append(&call->saved, bytes, size);
}

static bool may_write(struct hook_call *call, const char *name)
{
    struct error err;
    return hook_call_note(call, output_check_name(name ? name : "", &err), &err) == TROUPE_OK;
}

static void send_file(struct hook_call *call, const char *name, const void *bytes, size_t size,
                      bool is_appended)
{
    FileChunk chunk = FILE_CHUNK__INIT;
    chunk.name = (char *)name;
    chunk.data = (ProtobufCBinaryData){size, (uint8_t *)bytes};
    chunk.is_appended = is_appended;
    chunk.last = true;
    if (may_write(call, name))
        actor_send_file(call->view->actor, &chunk);
}

static void write_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    send_file(hook_call_of(handle), name, bytes, size, false);
}

static void append_file(troupe_trainer *handle, const char *name, const void *bytes, size_t size)
{
    send_file(hook_call_of(handle), name, bytes, size, true);
}

static void save_weights(troupe_trainer *handle, const char *name)
{
    struct hook_call *call = hook_call_of(handle);
    const struct training_view *view = call->view;
    struct weights_source source = {view->workload, &elastic_replica(view->engine)->store,
                                    view->run->state->step};
    struct error err;
    if (may_write(call, name) && hook_call_may_read_parameters(call))
        hook_call_note(call, weights_send(&source, view->actor, name, &err), &err);
}

void trainer_api_add_files(troupe_trainer_api *api)
{
    api->save_state = save_state;
    api->write_file = write_file;
    api->append_file = append_file;
    api->save_weights = save_weights;
}
