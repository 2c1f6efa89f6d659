#include "worker/elastic/rendezvous.h"

#include "base/clock.h"
#include "base/fault.h"
#include "rpc/proto/message.h"

#include <stdlib.h>
#include <string.h>

enum { GROUP_COUNT = 3 };

/* Lists each of the generation's collectives once, and returns their count. */
static size_t list_collectives(const struct rendezvous *rendezvous, struct collective *out[GROUP_COUNT])
{
    struct collective *all[GROUP_COUNT] = {rendezvous->stayers.collective, rendezvous->everyone.collective,
                                           rendezvous->survivors.collective};
    size_t count = 0;
    for (size_t i = 0; i < GROUP_COUNT; i++)
        if (all[i] && (i == 0 || all[i] != all[i - 1]))
            out[count++] = all[i];
    return count;
}

/* Stop requests */

/* With the lock held. A request may come before the generation that it is for has any collective. */
static void apply_stop_request(struct rendezvous *rendezvous)
{
    uint64_t generation = rendezvous->everyone.generation;
    rendezvous->should_pause = rendezvous->paused >= generation;
    if (rendezvous->aborted < generation || rendezvous->aborted_at)
        return;

    struct collective *collectives[GROUP_COUNT];
    rendezvous->aborted_at = clock_nanoseconds();
    for (size_t count = list_collectives(rendezvous, collectives), i = 0; i < count; i++)
        collective_abort(collectives[i]);
}

void rendezvous_interrupt(struct rendezvous *rendezvous, const void *note, size_t size)
{
    if (!note) {
        rendezvous->should_stop = true;
        return;
    }

    StopRequest *request =
        message_unpack(&stop_request__descriptor, (ProtobufCBinaryData){size, (uint8_t *)note});
    pthread_mutex_lock(&rendezvous->lock);
    if (request) {
        rendezvous->paused = request->paused;
        rendezvous->aborted = request->aborted;
        apply_stop_request(rendezvous);
    }
    pthread_mutex_unlock(&rendezvous->lock);
    message_free(request);
}

struct rendezvous_activity rendezvous_observe(struct rendezvous *rendezvous)
{
    struct collective *collectives[GROUP_COUNT];
    pthread_mutex_lock(&rendezvous->lock);
    struct rendezvous_activity activity = {rendezvous->is_training, .aborted_at = rendezvous->aborted_at};
    for (size_t count = list_collectives(rendezvous, collectives), i = 0; i < count; i++)
        activity.is_waiting |= collective_is_awaited(collectives[i]);
    pthread_mutex_unlock(&rendezvous->lock);
    return activity;
}

/* The groups */

static void set_groups(struct rendezvous *rendezvous, struct process_group stayers,
                       struct process_group everyone, struct process_group survivors)
{
    pthread_mutex_lock(&rendezvous->lock);
    rendezvous->stayers = stayers;
    rendezvous->everyone = everyone;
    rendezvous->survivors = survivors;
    rendezvous->aborted_at = 0;
    apply_stop_request(rendezvous);
    pthread_mutex_unlock(&rendezvous->lock);
}

/* They last until the next `listen`, in case a peer still reads from their memory. */
static void close_groups(struct rendezvous *rendezvous)
{
    struct collective *collectives[GROUP_COUNT];
    struct collective *taken = rendezvous->owns_stayers ? NULL : rendezvous->stayers.collective;
    size_t count = list_collectives(rendezvous, collectives);
    struct process_group none = {rendezvous->everyone.generation, .collective = NULL};
    set_groups(rendezvous, none, none, none);

    for (size_t i = 0; i < count; i++) {
        if (collectives[i] != taken) {
            collective_retire(collectives[i]);
            collective_destroy(collectives[i]);
        }
    }
}

/* Gives the group its collective, and appends the address. */
static enum status listen_in(const struct rendezvous *rendezvous, const char *backend_name,
                             struct process_group *group, struct text *address, struct error *err)
{
    const RankAssignment *assignment = rendezvous->assignment;
    struct group_config membership = {(int)group->rank, (int)group->world_size, assignment->node_threads,
                                      assignment->host, rendezvous->device};
    const struct backend *backend;
    enum status status = backend_find(backend_name, &backend, err);
    return status == STATUS_OK ? collective_listen(backend, &membership, &group->collective, address, err)
                               : status;
}

static enum status open_groups(struct rendezvous *rendezvous, Endpoint *endpoint, struct error *err)
{
    const RankAssignment *assignment = rendezvous->assignment;
    struct process_group stayers = {assignment->generation, assignment->rank, assignment->n_nodes, NULL};
    struct text address = {0}, handover_address = {0};
    enum status status = stayers.rank < stayers.world_size
                             ? listen_in(rendezvous, assignment->backend, &stayers, &address, err)
                             : STATUS_OK;

    struct process_group everyone = stayers;
    everyone.world_size += assignment->leavers;
    if (status == STATUS_OK && assignment->leavers > 0)
        status = listen_in(rendezvous, assignment->handover_backend, &everyone, &handover_address, err);

    rendezvous->owns_stayers = true;
    set_groups(rendezvous, stayers, everyone, (struct process_group){0});
    endpoint->address = message_bytes(&address);
    endpoint->handover_address = message_bytes(&handover_address);
    return status;
}

const struct process_group *rendezvous_take_stayers(struct rendezvous *rendezvous)
{
    rendezvous->owns_stayers = false;
    return &rendezvous->stayers;
}

/* The group with the leavers is left alone. A leaver that is done must not look like a failure. */
void rendezvous_break(struct rendezvous *rendezvous)
{
    if (rendezvous->stayers.collective)
        collective_retire(rendezvous->stayers.collective);
    if (rendezvous->survivors.collective &&
        rendezvous->survivors.collective != rendezvous->everyone.collective)
        collective_retire(rendezvous->survivors.collective);
}

/* The scheduler's calls */

static void set_training(struct rendezvous *rendezvous, bool is_training)
{
    pthread_mutex_lock(&rendezvous->lock);
    rendezvous->is_training = is_training;
    pthread_mutex_unlock(&rendezvous->lock);
}

/* NULL unless it is a call to that method, with such an argument. */
static void *argument_of(const struct actor_call *call, const char *method,
                         const ProtobufCMessageDescriptor *descriptor)
{
    return strcmp(call->method, method) == 0
               ? message_unpack(descriptor, (ProtobufCBinaryData){call->size, (uint8_t *)call->argument})
               : NULL;
}

/* Takes the assignment. */
static enum status answer_listen(struct rendezvous *rendezvous, RankAssignment *assignment,
                                 const struct sharding *sharding, const Endpoint *state)
{
    FAULT_POINT("listen");
    close_groups(rendezvous);
    message_free(rendezvous->assignment);
    rendezvous->assignment = assignment;
    partition_free(&rendezvous->partition);
    partition_make(&rendezvous->partition, sharding, assignment->n_nodes, assignment->nodes);

    struct error err;
    Endpoint *endpoint = message_copy(state);
    enum status status = open_groups(rendezvous, endpoint, &err);
    endpoint->host = string_copy(assignment->host);
    endpoint->device = string_copy(rendezvous->device->name);
    if (!rendezvous_is_leaver(rendezvous))
        endpoint->optimizer_bytes =
            partition_memory(&rendezvous->partition, assignment->rank, false).optimizer;

    struct text packed = {0};
    message_pack(endpoint, &packed);
    actor_reply(rendezvous->actor, status, &packed, &err);
    text_free(&packed);
    message_free(endpoint);
    return status;
}

enum status rendezvous_await(struct rendezvous *rendezvous, const struct sharding *sharding,
                             const Endpoint *state, struct error *err)
{
    bool has_listened = false;
    for (struct actor_call call; actor_next_call(rendezvous->actor, &call);) {
        RankAssignment *assignment = argument_of(&call, "listen", &rank_assignment__descriptor);
        if (assignment) {
            has_listened = answer_listen(rendezvous, assignment, sharding, state) == STATUS_OK;
            continue;
        }

        message_free(rendezvous->members);
        rendezvous->members = has_listened ? argument_of(&call, "train", &members__descriptor) : NULL;
        set_training(rendezvous, true);
        return rendezvous->members
                   ? STATUS_OK
                   : error_set(err, STATUS_FAILED, "the call to %s is malformed or out of turn", call.method);
    }
    return STATUS_INTERRUPTED;
}

void rendezvous_leave(struct rendezvous *rendezvous, enum status status, const struct text *result,
                      const struct error *err)
{
    if (!rendezvous->is_training)
        return;
    set_training(rendezvous, false);
    actor_reply(rendezvous->actor, status, result, err);
}

/* Connecting */

static enum status connect_to_members(struct collective *collective, const Members *members, bool is_handover,
                                      struct error *err)
{
    struct address *addresses = memory_new(members->n_endpoints, sizeof *addresses);
    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        const Endpoint *endpoint = members->endpoints[rank];
        ProtobufCBinaryData bytes = is_handover ? endpoint->handover_address : endpoint->address;
        addresses[rank] = (struct address){bytes.data, bytes.len, endpoint->host};
    }

    enum status status = collective_connect(collective, addresses, err);
    free(addresses);
    return status;
}

enum status rendezvous_connect(struct rendezvous *rendezvous, struct error *err)
{
    enum status status = STATUS_OK;
    if (rendezvous->assignment->leavers > 0)
        status = connect_to_members(rendezvous->everyone.collective, rendezvous->members, true, err);
    if (status == STATUS_OK && !rendezvous_is_leaver(rendezvous))
        status = connect_to_members(rendezvous->stayers.collective, rendezvous->members, false, err);
    return status;
}

static enum status connect_survivors(struct rendezvous *rendezvous, const bool *is_included,
                                     const struct text *all, struct error *err)
{
    struct address *addresses = NULL;
    size_t count = 0;
    for (size_t rank = 0; rank < rendezvous->everyone.world_size; rank++)
        if (is_included[rank])
            *APPEND(addresses, count) = (struct address){all[rank].data, all[rank].length,
                                                         rendezvous->members->endpoints[rank]->host};

    enum status status = collective_connect(rendezvous->survivors.collective, addresses, err);
    free(addresses);
    return status;
}

enum status rendezvous_split(struct rendezvous *rendezvous, const bool *is_included, struct error *err)
{
    const struct process_group *everyone = &rendezvous->everyone;
    struct process_group survivors = {everyone->generation, .collective = NULL};
    for (size_t rank = 0; rank < everyone->world_size; rank++) {
        survivors.world_size += is_included[rank];
        survivors.rank += is_included[rank] && rank < everyone->rank;
    }
    if (survivors.world_size == everyone->world_size) {
        set_groups(rendezvous, rendezvous->stayers, *everyone, *everyone);
        return STATUS_OK;
    }

    /* A GPU serves one NCCL group at a time, and the stayers have that. */
    const char *backend = rendezvous->assignment->handover_backend;
    struct text *all = memory_new(everyone->world_size, sizeof *all);
    enum status status = is_included[everyone->rank]
                             ? listen_in(rendezvous, strcmp(backend, "nccl") == 0 ? "gloo" : backend,
                                         &survivors, &all[everyone->rank], err)
                             : STATUS_OK;
    set_groups(rendezvous, rendezvous->stayers, *everyone, survivors);
    if (status == STATUS_OK)
        status = process_group_all_gather(everyone, all, "a regroup", err);
    if (status == STATUS_OK && survivors.collective)
        status = connect_survivors(rendezvous, is_included, all, err);

    for (size_t rank = 0; rank < everyone->world_size; rank++)
        text_free(&all[rank]);
    free(all);
    return status;
}

void rendezvous_open(struct rendezvous *rendezvous, struct actor *actor, struct device *device)
{
    *rendezvous = (struct rendezvous){.actor = actor, .device = device};
    pthread_mutex_init(&rendezvous->lock, NULL);
}

void rendezvous_close(struct rendezvous *rendezvous)
{
    close_groups(rendezvous);
    partition_free(&rendezvous->partition);
    message_free(rendezvous->members);
    message_free(rendezvous->assignment);
    pthread_mutex_destroy(&rendezvous->lock);
}
