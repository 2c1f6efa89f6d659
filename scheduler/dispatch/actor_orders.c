#include "scheduler/dispatch/actor_orders.h"

#include "rpc/proto/actor.pb-c.h"
#include "rpc/proto/message.h"
#include "scheduler/dispatch/membership.h"
#include "scheduler/state/node.h"
#include "scheduler/state/token.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static void pack_rank_assignment(const struct scheduler *scheduler, const struct core_worker *worker,
                                 struct text *out)
{
    const struct core_job *job = worker->job;
    const struct core_worker **members = membership_by_rank(job);
    RankAssignment assignment = RANK_ASSIGNMENT__INIT;
    assignment.generation = job->generation;
    assignment.rank = worker->rank;
    for (uint32_t rank = 0; rank < job->world_size; rank++) {
        *APPEND(assignment.nodes, assignment.n_nodes) = members[rank] ? members[rank]->node : 0;
        assignment.node_threads += assignment.nodes[rank] == worker->node ? (int32_t)job->demand.cpus : 0;
    }
    assignment.backend = (char *)membership_backend(scheduler, job);
    assignment.host = scheduler->nodes[worker->node].hello->host;
    assignment.leavers = job->leavers;
    assignment.host_backend = (char *)membership_host_backend(scheduler, job, job->world_size + job->leavers);

    message_pack(&assignment, out);
    free(assignment.nodes);
    free(members);
}

/* Every survivor lists the nodes of the same old generation, so the message would grow with their square. */
static void drop_repeated_nodes(Members *members)
{
    uint64_t *generations = NULL;
    size_t count = 0;
    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        for (size_t i = 0; i < members->endpoints[rank]->n_held; i++) {
            HeldShards *held = members->endpoints[rank]->held[i];
            size_t at = 0;
            while (at < count && generations[at] != held->generation)
                at++;
            if (at < count)
                held->n_nodes = 0;
            else
                *APPEND(generations, count) = held->generation;
        }
    }
    free(generations);
}

static void pack_members(struct scheduler *scheduler, const struct core_job *placed, struct text *out)
{
    struct job *job = job_find(scheduler, placed->id);
    const struct core_worker **members = membership_by_rank(placed);
    Members list = MEMBERS__INIT;
    for (uint32_t rank = 0; rank < placed->world_size + placed->leavers; rank++) {
        Endpoint *endpoint =
            members[rank] ? worker_find(scheduler, job->id, members[rank]->id)->endpoint : NULL;
        *APPEND(list.endpoints, list.n_endpoints) =
            endpoint ? message_copy(endpoint) : message_create(&endpoint__descriptor);
    }
    drop_repeated_nodes(&list);

    char *folder = checkpoints_folder(&job->checkpoints);
    if (scheduler->private_results || *job->submission->spec->checkpoint->dir)
        list.folder = folder;
    struct short_string claim = checkpoints_claim_of(job->submission);
    list.claim = claim.string;
    list.data = job->data ? job->data : list.data;
    list.fingerprint = job->fingerprint;
    list.checkpoints = output_list_checkpoints(folder, &list.n_checkpoints);
    message_pack(&list, out);
    membership_prepare(scheduler, job);
    free(list.checkpoints);
    free(folder);
    MESSAGE_CLEAR(&list, endpoints);
    free(list.endpoints);
    free(members);
}

static void pack_actor_init(struct scheduler *scheduler, const struct core_worker *worker, struct text *out)
{
    const struct job *job = job_find(scheduler, worker->job->id);
    struct short_string token = token_of_callers(scheduler, job);
    ActorInit init = ACTOR_INIT__INIT;
    init.plugin = job->submission->spec->model;
    init.token = token.string;
    init.host = scheduler->nodes[worker->node].hello->host;
    init.node = scheduler->nodes[worker->node].hello->name;
    init.certificate = scheduler->identity.actors.certificate;
    init.key = scheduler->identity.actors.key;
    message_pack(&init, out);
}

static void order_actor(struct scheduler *scheduler, const struct core_worker *worker,
                        const ActorOrder *order)
{
    const struct link *link = worker_find(scheduler, worker->job->id, worker->id)->link;
    if (link)
        stream_send(link->stream, order);
}

static void send_call(struct scheduler *scheduler, const struct core_worker *worker, enum call which)
{
    static char *const methods[] = {
        [CALL_PREPARE] = "prepare", [CALL_LISTEN] = "listen", [CALL_TRAIN] = "train"};
    const struct core_job *job = worker->job;
    struct text argument = {0};
    if (job->demand.kind == KIND_ACTOR)
        pack_actor_init(scheduler, worker, &argument);
    else if (which == CALL_PREPARE)
        message_pack(job_find(scheduler, job->id)->submission->spec, &argument);
    else if (which == CALL_LISTEN)
        pack_rank_assignment(scheduler, worker, &argument);
    else
        pack_members(scheduler, job, &argument);

    ActorCall call = ACTOR_CALL__INIT;
    call.id = (which == CALL_PREPARE ? 0 : job->generation * CALLS_PER_GENERATION) + which;
    call.method = job->demand.kind == KIND_ACTOR ? call.method : methods[which];
    call.argument = message_bytes(&argument);
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_CALL;
    order.call = &call;
    order_actor(scheduler, worker, &order);
    text_free(&argument);
}

struct train_call {
    struct scheduler *scheduler;
    uint32_t job, worker;
    uint64_t generation;
};

static void send_train_call(void *context)
{
    struct train_call *call = context;
    const struct core_worker *worker = core_worker(core_job(&call->scheduler->core, call->job), call->worker);
    if (worker && worker->job->generation == call->generation)
        send_call(call->scheduler, worker, CALL_TRAIN);
    io_queue_leave(&call->scheduler->io, call->job);
    free(call);
}

void order_call(struct scheduler *scheduler, const struct core_worker *worker, enum call which)
{
    if (which != CALL_TRAIN) {
        send_call(scheduler, worker, which);
        return;
    }

    /* Its argument lists the job's checkpoints, so it waits for any that are being written or pruned. */
    struct train_call *call = memory_new(1, sizeof *call);
    *call = (struct train_call){scheduler, worker->job->id, worker->id, worker->job->generation};
    io_queue_enter(&scheduler->io, call->job, IO_IN_ORDER, send_train_call, call);
}

void order_stop_request(struct scheduler *scheduler, const struct core_worker *worker)
{
    struct text note = {0};
    StopRequest stop_request = STOP_REQUEST__INIT;
    stop_request.paused = worker->job->paused;
    stop_request.aborted = worker->job->aborted;
    message_pack(&stop_request, &note);

    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_INTERRUPT;
    order.interrupt = message_bytes(&note);
    order_actor(scheduler, worker, &order);
    text_free(&note);
}

/* When a whole job stops, a program may be in code of its own, where only a signal reaches it. A worker that
 * is stopped alone is waiting for that, and one that had no launcher is not ours to kill. */
void order_program_stop(struct scheduler *scheduler, const struct core_worker *worker)
{
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_STOP;
    order.stop = worker->job->is_stopping && !scheduler->serves_parent ? SIGTERM : 0;
    order_actor(scheduler, worker, &order);
}

void order_stack_dump(struct scheduler *scheduler, const struct core_worker *worker)
{
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_IS_STALLED;
    order.is_stalled = true;
    order_actor(scheduler, worker, &order);
}

void order_program_signal(struct scheduler *scheduler, const struct core_worker *worker, int signal)
{
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_SIGNAL;
    order.signal = signal;
    order_actor(scheduler, worker, &order);
}
