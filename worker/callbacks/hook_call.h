/* What a hook is given, and what the calls of <troupe/trainer.h> reach through it. Training thread only. */
#pragma once

#include "base/memory.h"
#include "plugins/loader/call_result.h"
#include "worker/callbacks/requests.h"
#include "worker/callbacks/stage.h"
#include "worker/elastic/run_state.h"
#include "worker/model/workload.h"

#include <troupe/callback.h>

/* The job that hooks see. All of it is borrowed. */
struct training_view {
    const struct workload *workload;
    struct elastic *engine;
    struct actor *actor;
    struct device *device;
    RunState *run;
    bool has_spoilt_parameters; /* by a gather on NCCL that was aborted; the next regroup mends them */
};

/* Who else is in the hook, and so whether it can make requests and use collectives. */
enum collective_scope {
    SCOPE_ALL,
    SCOPE_CATCHING_UP, /* a newcomer fires it alone, after the others */
    SCOPE_NONE,        /* the job is ending, or rolling back */
};

struct hook_call {
    troupe_trainer handle;
    const struct training_view *view;
    enum collective_scope scope;
    uint64_t number; /* of the latest call that has one; all workers count alike */

    const struct plugin *plugin;
    int hook; /* a TROUPE_ID_ */
    struct call_result result;

    /* What hooks leave behind. */
    struct requests requests; /* until the workers sync them */
    struct text saved;        /* by on_save_checkpoint */
};

/* trainer_api.c: makes it ready for its first call. */
void hook_call_init(struct hook_call *call, const struct training_view *view);

/* The rest is for the files that answer those calls. Each of them fills in its part of the table. */
void trainer_api_add_requests(troupe_trainer_api *api);
void trainer_api_add_collectives(troupe_trainer_api *api);
void trainer_api_add_files(troupe_trainer_api *api);

static inline struct hook_call *hook_call_of(troupe_trainer *handle)
{
    return CONTAINER_OF(handle, struct hook_call, handle);
}

/* A failure also fails the hook, whatever that returns. */
static inline troupe_status hook_call_note(struct hook_call *call, enum status status,
                                           const struct error *err)
{
    return call_result_note(&call->result, status, err) ? TROUPE_OK : TROUPE_FAILED;
}

/* These hooks may fire on some workers only. */
static inline bool hook_call_is_local(const struct hook_call *call)
{
    return call->hook == TROUPE_ID_on_log || call->hook == TROUPE_ID_on_save_checkpoint ||
           call->hook == TROUPE_ID_on_load_checkpoint;
}

/* The index of a parameter of that name and size. If there is none, it fails the hook. */
static inline bool hook_call_find_tensor(struct hook_call *call, const char *name, size_t count, size_t *out)
{
    struct error err;
    return hook_call_note(call, model_find_sized(&call->view->workload->model, name, count, out, &err),
                          &err) == TROUPE_OK;
}

/* Only hooks that fire after a failure can find that they may not. It then fails the hook. */
static inline bool hook_call_may_read_parameters(struct hook_call *call)
{
    if (call->view->has_spoilt_parameters)
        call_result_fail(&call->result,
                         "the parameters cannot be read, since a failure cut their gathering short");
    return !call->view->has_spoilt_parameters;
}
