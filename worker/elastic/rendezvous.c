#include "worker/elastic/rendezvous.h"

#include "base/clock.h"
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
    bool is_interim = generation_is_interim(generation);
    rendezvous->should_pause = !is_interim && rendezvous->paused >= generation;
    if ((is_interim ? rendezvous->aborted_interim : rendezvous->aborted) < generation ||
        rendezvous->aborted_at)
        return;

    struct collective *collectives[GROUP_COUNT];
    rendezvous->aborted_at = clock_nanoseconds();
    for (size_t count = list_collectives(rendezvous, collectives), i = 0; i < count; i++)
        collective_abort(collectives[i]);
}

/* With the lock held. */
static void abort_up_to(struct rendezvous *rendezvous, uint64_t generation)
{
    uint64_t *aborted =
        generation_is_interim(generation) ? &rendezvous->aborted_interim : &rendezvous->aborted;
    *aborted = generation > *aborted ? generation : *aborted;
    apply_stop_request(rendezvous);
}

void rendezvous_abort(struct rendezvous *rendezvous, uint64_t generation)
{
    pthread_mutex_lock(&rendezvous->lock);
    abort_up_to(rendezvous, generation);
    pthread_mutex_unlock(&rendezvous->lock);
}

/* The scheduler sends a request whenever the stream connects, and so any request ends an interim generation.
 */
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
        rendezvous->paused = generation_of_workers(request->paused);
        abort_up_to(rendezvous, generation_of_workers(request->aborted));
    }
    if (rendezvous_is_interim(rendezvous))
        abort_up_to(rendezvous, rendezvous->everyone.generation);
    pthread_mutex_unlock(&rendezvous->lock);
    message_free(request);
}

struct rendezvous_activity rendezvous_observe(struct rendezvous *rendezvous)
{
    struct collective *collectives[GROUP_COUNT];
    pthread_mutex_lock(&rendezvous->lock);
    struct rendezvous_activity activity = {rendezvous->is_training, .aborted_at = rendezvous->aborted_at};
    for (size_t count = list_collectives(rendezvous, collectives), i = 0; i < count; i++) {
        activity.is_waiting |= collective_is_awaited(collectives[i]);
        collective_check_peers(collectives[i]);
    }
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
                             bool has_only_stayers, struct process_group *group, struct text *address,
                             struct error *err)
{
    const RankAssignment *assignment = rendezvous->assignment;
    struct group_config config = {(int)group->rank,         (int)group->world_size,
                                  assignment->node_threads, assignment->host,
                                  rendezvous->device,       .timeout_ms = rendezvous->timeout_ms};
    config.nodes = has_only_stayers ? assignment->nodes : NULL;
    enum status status = device_backend_find(backend_name, &config.device_backend, err);
    if (status != STATUS_OK)
        return status;

    const struct backend *backend =
        backend_find(config.device_backend ? assignment->host_backend : backend_name);
    return collective_listen(backend, &config, &group->collective, address, err);
}

static enum status open_groups(struct rendezvous *rendezvous, uint64_t generation, Endpoint *endpoint,
                               struct error *err)
{
    const RankAssignment *assignment = rendezvous->assignment;
    struct process_group stayers = {generation, assignment->rank, assignment->n_nodes, NULL};
    struct text address = {0}, handover_address = {0};
    enum status status = stayers.rank < stayers.world_size
                             ? listen_in(rendezvous, assignment->backend, true, &stayers, &address, err)
                             : STATUS_OK;

    struct process_group everyone = stayers;
    everyone.world_size += assignment->leavers;
    if (status == STATUS_OK && assignment->leavers > 0)
        status = listen_in(rendezvous, assignment->host_backend, false, &everyone, &handover_address, err);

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

static void describe_shards(const struct partition *partition, size_t rank, Endpoint *endpoint)
{
    endpoint->optimizer_bytes = partition_memory(partition, rank, false).optimizer;
    for (size_t shard = 0; shard < partition->shard_count; shard++)
        for (size_t copy = 0; copy < partition->copies; copy++)
            if (partition_holder(partition, shard, copy) == rank)
                *APPEND(endpoint->shards, endpoint->n_shards) = (int64_t)shard;
}

enum status rendezvous_listen(struct rendezvous *rendezvous, RankAssignment *assignment, uint64_t generation,
                              const struct sharding *sharding, Endpoint *endpoint, struct error *err)
{
    close_groups(rendezvous);
    message_free(rendezvous->assignment);
    rendezvous->assignment = assignment;
    partition_free(&rendezvous->partition);
    partition_make(&rendezvous->partition, sharding, assignment->n_nodes, assignment->nodes);

    enum status status = open_groups(rendezvous, generation, endpoint, err);
    endpoint->host = string_copy(assignment->host);
    endpoint->device = string_copy(rendezvous->device->name);
    if (!rendezvous_is_leaver(rendezvous))
        describe_shards(&rendezvous->partition, assignment->rank, endpoint);
    return status;
}

void rendezvous_begin(struct rendezvous *rendezvous, Members *members)
{
    message_free(rendezvous->members);
    rendezvous->members = members;
    set_training(rendezvous, true);
}

void rendezvous_leave(struct rendezvous *rendezvous, enum status status, const struct text *result,
                      const struct error *err)
{
    if (!rendezvous->is_training)
        return;

    struct text breakage = {0};
    if (rendezvous->breakage &&
        !rendezvous_is_interim(rendezvous)) /* whose ranks the scheduler does not know */
        message_pack(rendezvous->breakage, &breakage);
    set_training(rendezvous, false);
    actor_reply(rendezvous->actor, status, status == STATUS_BROKEN ? &breakage : result, err);
    text_free(&breakage);
    message_free(rendezvous->breakage);
    rendezvous->breakage = NULL;
}

/* Connecting */

static void note_unreachable(struct rendezvous *rendezvous, const struct address *addresses, size_t count)
{
    Breakage *breakage = rendezvous->breakage = message_create(&breakage__descriptor);
    for (uint32_t rank = 0; rank < count; rank++)
        if (addresses[rank].is_unreachable)
            *APPEND(breakage->unreachable, breakage->n_unreachable) = rank;
}

static enum status connect_to_members(struct rendezvous *rendezvous, bool is_handover, struct error *err)
{
    const Members *members = rendezvous->members;
    struct address *addresses = memory_new(members->n_endpoints, sizeof *addresses);
    for (size_t rank = 0; rank < members->n_endpoints; rank++) {
        const Endpoint *endpoint = members->endpoints[rank];
        ProtobufCBinaryData bytes = is_handover ? endpoint->handover_address : endpoint->address;
        addresses[rank] = (struct address){bytes.data, bytes.len, .host = endpoint->host};
    }

    const struct process_group *group = is_handover ? &rendezvous->everyone : &rendezvous->stayers;
    enum status status = collective_connect(group->collective, addresses, err);
    if (status == STATUS_BROKEN)
        note_unreachable(rendezvous, addresses, members->n_endpoints);
    free(addresses);
    return status;
}

enum status rendezvous_connect(struct rendezvous *rendezvous, struct error *err)
{
    enum status status = STATUS_OK;
    if (rendezvous->assignment->leavers > 0)
        status = connect_to_members(rendezvous, true, err);
    if (status == STATUS_OK && !rendezvous_is_leaver(rendezvous))
        status = connect_to_members(rendezvous, false, err);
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
                                                         .host = rendezvous->members->endpoints[rank]->host};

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
    struct text *all = memory_new(everyone->world_size, sizeof *all);
    enum status status = is_included[everyone->rank]
                             ? listen_in(rendezvous, rendezvous->assignment->host_backend, false, &survivors,
                                         &all[everyone->rank], err)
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

void rendezvous_open(struct rendezvous *rendezvous, struct actor *actor, struct device *device,
                     int64_t timeout_ms)
{
    *rendezvous = (struct rendezvous){actor, device, .timeout_ms = timeout_ms};
    pthread_mutex_init(&rendezvous->lock, NULL);
}

void rendezvous_close(struct rendezvous *rendezvous)
{
    close_groups(rendezvous);
    partition_free(&rendezvous->partition);
    message_free(rendezvous->members);
    message_free(rendezvous->assignment);
    message_free(rendezvous->breakage);
    pthread_mutex_destroy(&rendezvous->lock);
}
