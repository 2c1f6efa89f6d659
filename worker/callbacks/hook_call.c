#include "worker/callbacks/hook_call.h"

#include "worker/plugin/job_plugin.h"
#include "worker/zero/remote_reads.h"

#include <stdio.h>
#include <string.h>

const CallbackState *hook_call_saved_state(const struct hook_call *call)
{
    const struct plugin *all = call->view->workload->callbacks;
    size_t earlier = job_plugin_occurrence(all, (size_t)(call->plugin - all));
    const TrainerState *state = call->view->run->state;
    for (size_t i = 0; i < state->n_callbacks; i++)
        if (strcmp(state->callbacks[i]->name, call->plugin->entry->name) == 0 && earlier-- == 0)
            return state->callbacks[i];
    return NULL;
}

void hook_call_describe(const struct hook_call *call, const char *function, char *out, size_t size)
{
    bool is_joinable = call->hook == TROUPE_ID_join_step || call->hook == TROUPE_ID_join_main;
    snprintf(out, size, "%s of %s, hook %s", function, call->plugin->title.string,
             is_joinable ? "join_step or join_main" : call->plugin->kind->hooks[call->hook].name);
}

bool hook_call_find_tensor(struct hook_call *call, const char *name, size_t count, size_t *out)
{
    struct error err;
    enum status status = model_find_sized(&call->view->workload->model, name, count, out, &err);
    return hook_call_note(call, status, &err) == TROUPE_OK;
}

struct range hook_call_arrays(const struct hook_call *call)
{
    struct range arrays = {STATE_FIRST_EXTRA, call->plugin->options.state_count};
    for (const struct plugin *earlier = call->view->workload->callbacks; earlier < call->plugin; earlier++)
        arrays.first += earlier->options.state_count;
    return arrays;
}

bool hook_call_find_array(struct hook_call *call, troupe_tensor_state state, size_t *out)
{
    struct range arrays = hook_call_arrays(call);
    *out = arrays.first + (size_t)state;
    if ((size_t)state < arrays.count && *out < STATE_FIRST_EXTRA + call->view->workload->tensor_state_count)
        return true;
    call_result_fail(&call->result, "%d is not a tensor state that its create has declared", state);
    return false;
}

bool hook_call_has_gradient(struct hook_call *call, const char *function)
{
    if (call->hook >= TROUPE_ID_join_step && call->hook <= TROUPE_ID_on_before_optimizer_step)
        return true;
    call_result_fail(&call->result, "this hook may not call %s", function);
    return false;
}

static const float *find_written(const void *changes, size_t tensor)
{
    return weight_changes_find(changes, tensor);
}

enum status hook_call_serve_reads(const struct hook_call *call, struct error *err)
{
    const struct replica *replica = elastic_replica(call->view->engine);
    return replica->partition.cuts_parameters ? remote_reads_serve(&replica->store, &replica->group, err)
                                              : STATUS_OK;
}

/* NULL if they can be. */
static const char *why_unreadable(const struct hook_call *call)
{
    if (call->hook == TROUPE_ID_on_after_optimizer_step)
        return "they are not gathered yet; use troupe_state_parts, or on_train_batch_end";
    if (call->view->has_spoilt_parameters)
        return "a failure cut their gathering short";

    bool may_be_alone = call->hook == TROUPE_ID_on_log || call->hook == TROUPE_ID_on_save_checkpoint ||
                        call->scope == SCOPE_NONE;
    if (may_be_alone && call->view->workload->job->trainer->zero_stage == 3)
        return "at trainer.zero_stage 3 other workers hold them, and may not be in this hook; use another hook";

    bool is_in_attempt =
        !hook_call_is_local(call) && call->hook != TROUPE_ID_on_membership_change && call->scope == SCOPE_ALL;
    return is_in_attempt && weight_changes_have_swap(&call->changes, call->view->run->calls)
               ? "troupe_swap_tensor_state has yet to take effect; read them in a later hook"
               : NULL;
}

bool hook_call_find_weights(struct hook_call *call, struct weights_source *out)
{
    const struct training_view *view = call->view;
    const char *why = why_unreadable(call);
    if (why)
        call_result_fail(&call->result, "the parameters cannot be read, since %s", why);
    const struct replica *replica = elastic_replica(view->engine);
    *out = (struct weights_source){view->workload,         &replica->store, &replica->group,
                                   view->run->state->step, find_written,    &call->changes};
    return !why;
}
