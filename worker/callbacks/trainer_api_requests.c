/* Answers the calls that <troupe/trainer.h> lists under "Requests". Each only notes a request. */
#include "worker/callbacks/hook_call.h"

#include <math.h>
#include <string.h>

static void add_request(troupe_trainer *handle, const char *function, enum request_kind kind,
                        const char *name, double value)
{
    struct hook_call *call = hook_call_of(handle);
    if (hook_call_is_local(call))
        call_result_fail(&call->result, "this hook may not call %s", function);
    else if (call->scope == SCOPE_ALL)
        *APPEND(call->requests.items, call->requests.count) =
            (struct request){kind, .call = call->number, .step = troupe_step(handle), .value = value,
                             .name = string_copy(name)};
}

static void log_metric(troupe_trainer *handle, const char *name, double value)
{
    size_t length = name ? strlen(name) : 0;
    if (length == 0 || length > REQUEST_MAX_NAME_BYTES) {
        call_result_fail(&hook_call_of(handle)->result, "troupe_log needs a name of 1 to %d bytes, not %s",
                         REQUEST_MAX_NAME_BYTES, format_quoted(name ? name : "").string);
        return;
    }
    add_request(handle, "troupe_log", REQUEST_METRIC, name, value);
}

static void request_stop(troupe_trainer *handle)
{
    add_request(handle, "troupe_request_stop", REQUEST_STOP, "", 0);
}

static void request_checkpoint(troupe_trainer *handle)
{
    struct hook_call *call = hook_call_of(handle);
    if (call->hook == TROUPE_ID_teardown && call->scope == SCOPE_ALL)
        call_result_fail(&call->result, "this hook may not call troupe_request_checkpoint");
    else
        add_request(handle, "troupe_request_checkpoint", REQUEST_CHECKPOINT, "", 0);
}

static void set_learning_rate(troupe_trainer *handle, double rate)
{
    struct hook_call *call = hook_call_of(handle);
    if (!(rate >= 0 && isfinite(rate))) {
        call_result_fail(&call->result, "troupe_set_learning_rate needs a finite rate of at least 0, not %g",
                         rate);
        return;
    }

    for (size_t i = 0; i < call->requests.count; i++) /* within one call, the last rate counts */
        if (call->requests.items[i].kind == REQUEST_RATE && call->requests.items[i].call == call->number)
            call->requests.items[i].value = rate;
    add_request(handle, "troupe_set_learning_rate", REQUEST_RATE, "", rate);
}

void trainer_api_add_requests(troupe_trainer_api *api)
{
    api->log = log_metric;
    api->request_stop = request_stop;
    api->request_checkpoint = request_checkpoint;
    api->set_learning_rate = set_learning_rate;
}
