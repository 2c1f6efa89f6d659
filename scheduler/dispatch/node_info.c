#include "scheduler/dispatch/node_info.h"

#include "rpc/proto/message.h"

static const char *node_state_name(const struct core_node *node)
{
    if (node->state != NODE_UP)
        return node->state == NODE_LOST ? "down" : "silent";
    for (const struct core_worker *worker = node->workers; node->drain && worker; worker = worker->next)
        if (!worker_stays(worker))
            return "draining";
    return node->drain ? "drained" : node->record.avoided_until ? "avoided" : "up";
}

/* Leaves `why` empty if nothing is held against the node. */
static void explain_avoidance(const struct scheduler *scheduler, uint32_t index, uint32_t owner,
                              struct text *why)
{
    const struct core *core = &scheduler->core;
    const struct failure_record *record = &core->nodes[index].record;
    if (record->avoided_until)
        text_printf(why, "avoided for %.0fs more: %s", seconds_avoided(record, scheduler->now),
                    owner == EVERY_OWNER ? record->cause : "jobs have failed there");

    for (size_t i = 0; why->length == 0 && i < core->suspicious.count; i++) {
        const struct core_job *job = core->suspicious.items[i];
        const struct suspect *suspect =
            owner == EVERY_OWNER || owner == job->demand.owner ? core_suspect(job, index) : NULL;
        if (suspect && suspect->record.avoided_until)
            text_printf(why, "avoided by job %u for %.0fs more: %s", job->id,
                        seconds_avoided(&suspect->record, scheduler->now), suspect->record.cause);
        else if (suspect && suspect->record.back_offs > 0)
            text_printf(why, "was avoided by job %u: %s", job->id, suspect->record.cause);
    }
}

static void describe_free(const struct core_node *node, NodeInfo *info)
{
    int64_t shares = info->gpus * CORE_WHOLE_GPU;
    for (int64_t gpu = 0; gpu < info->gpus; gpu++)
        shares -= node->taken_shares[gpu];
    info->free_cpu_share = node->free_cpus > 0 ? node->free_cpus : 0;
    info->free_cpus = (int64_t)info->free_cpu_share;
    info->free_memory = node->free_memory;
    info->free_gpus = __builtin_popcountll(node->free_gpus);
    info->free_gpu_share = (double)shares / CORE_WHOLE_GPU;
}

NodeInfo *node_get_info(const struct scheduler *scheduler, uint32_t index, uint32_t owner)
{
    const struct core_node *node = &scheduler->core.nodes[index];
    const struct node_state *state = &scheduler->nodes[index];
    NodeInfo *info = message_create(&node_info__descriptor);
    info->name = string_copy(node->name);
    info->state = string_copy(node_state_name(node));
    info->address = string_copy(state->hello->host);
    info->cpus = node->cpus;
    info->memory = node->memory;
    info->gpus = __builtin_popcountll(node->gpus);
    info->isolates_owners = state->hello->isolates_owners;
    info->heartbeat_delay = (double)state->heartbeat_delay_ms / 1e3;
    for (const struct core_worker *worker = node->workers; worker; worker = worker->next)
        info->workers += worker->job->demand.kind != KIND_GROUP;
    for (size_t i = 0; i < state->hello->n_labels; i++)
        *APPEND(info->labels, info->n_labels) = string_copy(state->hello->labels[i]);

    struct text why = {0};
    if (state->outage) {
        info->down_case = NODE_INFO__DOWN_DOWN_SINCE;
        info->down_since = state->outage->since;
        text_printf(&why, "%s", state->outage->reason);
    } else {
        describe_free(node, info);
        explain_avoidance(scheduler, index, owner, &why);
    }
    info->why_case = why.data ? NODE_INFO__WHY_REASON : NODE_INFO__WHY__NOT_SET;
    info->reason = why.data;
    return info;
}
