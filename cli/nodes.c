/* `troupe nodes`. */
#include "cli/remote.h"
#include "cli/table.h"

#include <inttypes.h>
#include <string.h>

static void add_row(struct table *table, const NodeInfo *node)
{
    struct text labels = {0};
    for (size_t i = 0; i < node->n_labels; i++)
        text_printf(&labels, "%s%s", i ? " " : "", node->labels[i]);

    table_add(table, "%s", node->name);
    table_add(table, "%s", node->state);
    table_add(table, "%s", node->address);
    table_add(table, "%" PRId64 "/%" PRId64, node->free_cpus, node->cpus);
    table_add(table, "%g/%" PRId64, node->free_gpu_share, node->gpus);
    table_add(table, "%.1f/%.1fG", (double)node->free_memory / 0x1p30, (double)node->memory / 0x1p30);
    table_add(table, "%" PRId64, node->workers);
    table_add(table, "%s", node->isolates_owners ? "yes" : "no");
    table_add(table, "%s", text_string(&labels));
    text_free(&labels);
}

static void print_nodes(const struct replies *nodes)
{
    struct table table = table_with_header(
        "NAME\tSTATE\tADDRESS\tFREE CPUS\tFREE GPUS\tFREE MEMORY\tWORKERS\tISOLATES\tLABELS");
    for (size_t i = 0; i < nodes->count; i++)
        add_row(&table, nodes->items[i]);
    table_print(&table);

    for (size_t i = 0; i < nodes->count; i++) {
        const NodeInfo *node = nodes->items[i];
        if (node->down_case)
            print_plain("node %s: down since %s: %s", node->name, format_date(node->down_since, true).string,
                        node->reason);
        else if (node->why_case)
            print_plain("node %s: %.*s", node->name, (int)strcspn(node->reason, "\n"), node->reason);
    }
}

static enum status list_nodes(struct remote *remote, struct error *err)
{
    struct replies nodes;
    enum status status = client_ask(&remote->client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, &nodes, err);
    if (status == STATUS_OK && remote->arguments->values[FLAG_JSON])
        print_json_list(nodes.items, nodes.count);
    else if (status == STATUS_OK)
        print_nodes(&nodes);
    replies_free(&nodes);
    return status;
}

const struct command command_nodes = {
    .name = "nodes",
    .usage = "[--json]",
    .summary = "lists its nodes",
    .details =
        "Lists the nodes, with what is free on each, whether it isolates owners, and why any is down or avoided.",
    .flags = TAKES(JSON) | TAKES(CLUSTER),
    .act = list_nodes,
};
