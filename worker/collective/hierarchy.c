/* Collectives among nodes that have several ranks. A node's ranks combine their data in shared memory. Its
 * first rank, the leader, then makes the operation with the other leaders over TCP, and the rest copy their
 * result from it. So what a node sends does not grow with its ranks. Exchanges go straight over TCP. */
#include "base/memory.h"
#include "worker/collective/gloo/gloo.h"
#include "worker/collective/shm/shm.h"

#include <limits.h>
#include <stdlib.h>

enum { LEADER = 0 }; /* among the node's ranks */

struct hierarchy {
    struct gloo *between_nodes;
    struct shm *on_node;
    int rank, world_size;
    struct range ranks; /* of this node */
};

/* The scheduler makes a node's ranks adjacent. The caller frees the result, which ends with the world size.
 */
static int *list_leaders(const struct group_config *config, size_t *count)
{
    int *leaders = NULL;
    size_t length = 0;
    for (int rank = 0; rank <= config->world_size; rank++)
        if (rank == 0 || rank == config->world_size || config->nodes[rank] != config->nodes[rank - 1])
            *APPEND(leaders, length) = rank;
    *count = length - 1;
    return leaders;
}

bool hierarchy_fits(const struct group_config *config)
{
    size_t count = 0;
    free(config->nodes ? list_leaders(config, &count) : NULL);
    return count > 1 && count < (size_t)config->world_size;
}

/* Operations */

static struct range part_of(const struct hierarchy *hierarchy, size_t items, size_t rank)
{
    return range_split(items, rank, (size_t)hierarchy->world_size);
}

/* Brings what the node gives into its leader's buffer. */
static enum status collect(struct hierarchy *hierarchy, const struct operation *operation, size_t items,
                           struct error *err)
{
    struct shm *shm = hierarchy->on_node;
    struct range ranks = hierarchy->ranks;
    bool is_leader = shm->control.rank == LEADER;
    if (operation->kind == OPERATION_BROADCAST) {
        size_t root = (size_t)operation->root - ranks.first;
        if (is_leader && root < ranks.count)
            shm_fetch(shm, (int)root, operation->type, (struct range){0, items});
        return STATUS_OK;
    }
    if (operation->kind == OPERATION_ALL_GATHER) {
        for (size_t peer = 0; is_leader && peer < ranks.count; peer++)
            shm_fetch(shm, (int)peer, operation->type, part_of(hierarchy, items, ranks.first + peer));
        return STATUS_OK;
    }

    shm_sum_own_part(shm, operation, items);
    enum status status = control_block_barrier(&shm->control, err);
    if (status == STATUS_OK && is_leader)
        shm_fetch_other_parts(shm, operation->type, items);
    return status;
}

static struct range result_of(const struct hierarchy *hierarchy, const struct operation *operation,
                              size_t items)
{
    if (operation->kind == OPERATION_REDUCE_SCATTER)
        return part_of(hierarchy, items, (size_t)hierarchy->rank);
    return (struct range){0, operation->kind != OPERATION_REDUCE || operation->root == hierarchy->rank ? items
                                                                                                       : 0};
}

static enum status run_collective(struct hierarchy *hierarchy, const struct operation *operation,
                                  struct error *err)
{
    struct shm *shm = hierarchy->on_node;
    size_t items = operation_items(operation, (size_t)hierarchy->world_size);
    enum status status = shm_begin(shm, operation, items, err);
    if (status == STATUS_OK)
        status = collect(hierarchy, operation, items, err);

    struct operation of_leaders = *operation;
    of_leaders.buffer = shm->buffers[LEADER];
    if (status == STATUS_OK && shm->control.rank == LEADER)
        status = gloo_backend.run(hierarchy->between_nodes, &of_leaders, err);
    if (status == STATUS_OK)
        status = control_block_barrier(&shm->control, err);
    if (status != STATUS_OK)
        return status;

    shm_fetch(shm, LEADER, operation->type, result_of(hierarchy, operation, items));
    shm_copy_back(shm, operation, items);
    return control_block_barrier(&shm->control, err);
}

static void hierarchy_abort(void *state)
{
    struct hierarchy *hierarchy = state;
    gloo_backend.abort(hierarchy->between_nodes);
    shm_backend.abort(hierarchy->on_node);
}

/* The node's other ranks would not hear of a failure on TCP. */
static enum status hierarchy_run(void *state, const struct operation *operation, struct error *err)
{
    struct hierarchy *hierarchy = state;
    bool is_tcps = operation->kind == OPERATION_EXCHANGE || hierarchy->ranks.count == 1;
    enum status status = is_tcps ? gloo_backend.run(hierarchy->between_nodes, operation, err)
                                 : run_collective(hierarchy, operation, err);
    if (status == STATUS_BROKEN)
        hierarchy_abort(hierarchy);
    return status;
}

static bool hierarchy_sums_in_rank_order(const void *state)
{
    (void)state;
    return false;
}

/* Memory. Each rank has its own copy even of what is replicated. */

static enum status hierarchy_allocate(void *state, size_t bytes, bool common, void **out, struct error *err)
{
    (void)common;
    return shm_backend.allocate(((struct hierarchy *)state)->on_node, bytes, false, out, err);
}

static void hierarchy_release(void *state, void *memory)
{
    shm_backend.release(((struct hierarchy *)state)->on_node, memory);
}

/* The beginning and the end */

static void hierarchy_close(void *state)
{
    struct hierarchy *hierarchy = state;
    if (hierarchy->between_nodes)
        gloo_backend.close(hierarchy->between_nodes);
    if (hierarchy->on_node)
        shm_backend.close(hierarchy->on_node);
    free(hierarchy);
}

/* A rank that waits for the network does not spin, since its training thread needs the core. */
static enum status listen_on_node(struct hierarchy *hierarchy, struct group_config config,
                                  struct text *address, struct error *err)
{
    config.rank -= (int)hierarchy->ranks.first;
    config.world_size = (int)hierarchy->ranks.count;
    config.node_threads = INT_MAX;
    void *state = NULL;
    enum status status = shm_backend.listen(&config, &state, address, err);
    hierarchy->on_node = state;
    if (status == STATUS_OK)
        hierarchy->on_node->first_rank = (int)hierarchy->ranks.first;
    return status;
}

/* An address is the one for TCP, and on a leader then the one for shared memory. */
static enum status hierarchy_listen(const struct group_config *config, void **state, struct text *address,
                                    struct error *err)
{
    size_t count, node = 0;
    int *leaders = list_leaders(config, &count);
    while (leaders[node + 1] <= config->rank)
        node++;

    struct hierarchy *hierarchy = memory_new(1, sizeof *hierarchy);
    *hierarchy =
        (struct hierarchy){.rank = config->rank,
                           .world_size = config->world_size,
                           .ranks = {(size_t)leaders[node], (size_t)(leaders[node + 1] - leaders[node])}};
    enum status status =
        gloo_listen_with_leaders(config, leaders, count, &hierarchy->between_nodes, address, err);
    if (status == STATUS_OK)
        status = listen_on_node(hierarchy, *config, address, err);
    if (status != STATUS_OK) {
        hierarchy_close(hierarchy);
        return status;
    }

    *state = hierarchy;
    return STATUS_OK;
}

static enum status hierarchy_connect(void *state, struct address *addresses, struct error *err)
{
    struct hierarchy *hierarchy = state;
    struct address leaders = addresses[hierarchy->ranks.first];
    size_t length = size_min(leaders.size, sizeof(struct segment_name));
    struct address on_node = {(const char *)leaders.bytes + leaders.size - length, length,
                              .host = leaders.host};

    enum status status = gloo_backend.connect(hierarchy->between_nodes, addresses, err);
    return status == STATUS_OK ? shm_backend.connect(hierarchy->on_node, &on_node, err) : status;
}

static enum status hierarchy_check_peers(void *state, struct error *err)
{
    struct hierarchy *hierarchy = state;
    if (atomic_load(&hierarchy->on_node->control.memory->is_broken))
        return error_set(err, STATUS_BROKEN, "another rank of this node has lost a peer");
    return gloo_backend.check_peers(hierarchy->between_nodes, err);
}

const struct backend hierarchy_backend = {
    .name = "gloo",
    .overlaps = true,
    .listen = hierarchy_listen,
    .connect = hierarchy_connect,
    .run = hierarchy_run,
    .sums_in_rank_order = hierarchy_sums_in_rank_order,
    .allocate = hierarchy_allocate,
    .release = hierarchy_release,
    .check_peers = hierarchy_check_peers,
    .abort = hierarchy_abort,
    .close = hierarchy_close,
};
