/* What a hook is given, and what the calls of <troupe/trainer.h> reach through it. Training thread only. */
#pragma once

#include "base/memory.h"
#include "plugins/loader/call_result.h"
#include "worker/callbacks/gradient_norms.h"
#include "worker/callbacks/requests.h"
#include "worker/callbacks/stage.h"
#include "worker/callbacks/weight_changes.h"
#include "worker/elastic/run_state.h"
#include "worker/model/weights_upload.h"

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
    struct weight_changes changes;

    /* Where on_save_checkpoint's state goes; NULL if this worker's is not wanted. */
    CallbackState *saving;
    struct text saved;
    struct state_files files; /* of the callbacks' states in the run state */

    /* What a hook has been told, which lasts until it returns. */
    struct gradient_norms norms;
    struct state_parts {
        troupe_state_part *items;
        size_t count;
    } parts[PLUGIN_MAX_TENSOR_STATES];
};

/* trainer_api.c. The first makes it ready for its first call, and the last accepts a zeroed one. */
void hook_call_init(struct hook_call *call, const struct training_view *view);
void hook_call_end(struct hook_call *call); /* after each */
void hook_call_free(struct hook_call *call);

/* The rest is for the files that answer those calls. Each of them fills in its part of the table. */
void trainer_api_add_requests(troupe_trainer_api *api);
void trainer_api_add_collectives(troupe_trainer_api *api);
void trainer_api_add_files(troupe_trainer_api *api);
void trainer_api_add_tensors(troupe_trainer_api *api);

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

/* These hooks may fire on some workers only, or outside any attempt. */
static inline bool hook_call_is_local(const struct hook_call *call)
{
    return call->hook == TROUPE_ID_on_log || call->hook == TROUPE_ID_on_save_checkpoint ||
           call->hook == TROUPE_ID_on_load_checkpoint || call->hook == TROUPE_ID_on_after_optimizer_step;
}

/* hook_call.c. Each that returns false has failed the hook. */

/* The plugin's entry among the callbacks' states in the run state, or NULL. */
const CallbackState *hook_call_saved_state(const struct hook_call *call);

/* As "troupe_barrier of callback x, hook y". */
void hook_call_describe(const struct hook_call *call, const char *function, char *out, size_t size);

/* The index of a parameter of that name and size. */
bool hook_call_find_tensor(struct hook_call *call, const char *name, size_t count, size_t *out);

/* The shards' array that holds one of the plugin's tensor states. */
bool hook_call_find_array(struct hook_call *call, troupe_tensor_state state, size_t *out);

/* Those of the shard store that are the callback's tensor states. */
struct range hook_call_arrays(const struct hook_call *call);

bool hook_call_has_gradient(struct hook_call *call, const char *function);

/* At stage 3 a hook on one worker may read the others' shards. So before the next collective, whether the
 * hook's or the loop's, every worker answers such reads. It does not fail the hook. */
enum status hook_call_serve_reads(const struct hook_call *call, struct error *err);

/* The weights as the hook sees them, with what has been written. */
bool hook_call_find_weights(struct hook_call *call, struct weights_source *out);
