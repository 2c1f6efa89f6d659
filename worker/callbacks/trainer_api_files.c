/* Answers the calls that <troupe/trainer.h> lists under "State and files". */
#include "rpc/job/outputs.h"
#include "worker/callbacks/hook_call.h"

static enum status append_state(struct hook_call *call, const void *bytes, size_t size, struct error *err)
{
    if (call->saving->file)
        return state_files_append(&call->files, bytes, size, err);
    if (size <= STATE_MAX_INLINE_BYTES - call->saved.length) {
        text_append(&call->saved, bytes, size);
        return STATUS_OK;
    }

    enum status status = state_files_add(&call->files, err);
    if (status != STATUS_OK)
        return status;
    call->saving->file = (uint32_t)call->files.count;
    status = state_files_append(&call->files, call->saved.data, call->saved.length, err);
    text_free(&call->saved);
    return status == STATUS_OK ? state_files_append(&call->files, bytes, size, err) : status;
}

static void save_state(troupe_trainer *handle, const void *bytes, size_t size)
{
    struct hook_call *call = hook_call_of(handle);
    struct error err;
    if (call->hook != TROUPE_ID_on_save_checkpoint)
        call_result_fail(&call->result, "troupe_save_state is for on_save_checkpoint");
    else if (call->saving)
        hook_call_note(call, append_state(call, bytes, size, &err), &err);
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
    struct weights_source source;
    struct error err;
    if (may_write(call, name) && hook_call_find_weights(call, &source))
        hook_call_note(call, weights_send(&source, call->view->actor, name, &err), &err);
}

void trainer_api_add_files(troupe_trainer_api *api)
{
    api->save_state = save_state;
    api->write_file = write_file;
    api->append_file = append_file;
    api->save_weights = save_weights;
}
