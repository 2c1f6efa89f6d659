/* `troupe cancel`, `remove`, `scale`, `drain`, `clear` and `remove-node`. */
#include "base/clock.h"
#include "cli/remote.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DRAIN_TIMEOUT_MS = 330000, POLL_MS = 50 };

static enum status cancel(struct remote *remote, struct error *err)
{
    Cancellation cancellation = CANCELLATION__INIT;
    cancellation.job = remote->job;
    cancellation.reason = "cancelled by `troupe cancel`";
    cancellation.grace_ms = remote->arguments->values[FLAG_FORCE] ? 0 : -1;
    return remote_request(remote, "Cancel", &cancellation, err);
}

static int newest_first(const void *a, const void *b)
{
    return (*(const uint32_t *)a < *(const uint32_t *)b) - (*(const uint32_t *)a > *(const uint32_t *)b);
}

/* In that order, so that none starts in the room that another leaves, or fails for having waited for it. */
static enum status cancel_all(struct remote *remote, struct error *err)
{
    qsort(remote->jobs.items, remote->jobs.count, sizeof *remote->jobs.items, newest_first);
    return remote_for_each(remote, cancel, err);
}

static enum status remove_job(struct remote *remote, struct error *err)
{
    JobQuery query = JOB_QUERY__INIT;
    query.job = remote->job;
    return remote_request(remote, "Remove", &query, err);
}

static enum status remove_all(struct remote *remote, struct error *err)
{
    return remote_for_each(remote, remove_job, err);
}

static enum status scale(struct remote *remote, struct error *err)
{
    Scaling scaling = SCALING__INIT;
    scaling.job = remote->job;
    enum status status =
        argument_integer("N", remote->arguments->operands[1], 0, INT32_MAX, &scaling.workers, err);
    return status == STATUS_OK ? remote_request(remote, "Scale", &scaling, err) : status;
}

static enum status poll_node(struct remote *remote, const char *name, bool *is_draining, struct error *err)
{
    struct replies nodes;
    enum status status = client_ask(&remote->client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, &nodes, err);
    *is_draining = false;
    for (size_t i = 0; i < nodes.count; i++) {
        const NodeInfo *node = nodes.items[i];
        if (strcmp(node->name, name) != 0)
            continue;
        *is_draining = strcmp(node->state, "draining") == 0;
        if (!*is_draining && node->workers > 0)
            fprintf(stderr,
                    "node %s: %lld workers of commands or actors cannot be moved, and are left to finish\n",
                    name, (long long)node->workers);
    }
    replies_free(&nodes);
    return status;
}

static enum status drain(struct remote *remote, struct error *err)
{
    Draining draining = DRAINING__INIT;
    draining.node = remote->arguments->operands[0];
    draining.is_undone = remote->arguments->values[FLAG_UNDO] != NULL;
    enum status status = remote_request(remote, "Drain", &draining, err);

    int64_t deadline = clock_milliseconds() + DRAIN_TIMEOUT_MS;
    for (bool is_draining = !draining.is_undone; status == STATUS_OK && is_draining;) {
        if (clock_milliseconds() > deadline)
            return error_set(err, STATUS_FAILED,
                             "node %s still has workers that have not handed over; see `troupe jobs`",
                             draining.node);
        loop_await_flag(remote->client.loop, &(bool){false}, clock_milliseconds() + POLL_MS);
        status = poll_node(remote, draining.node, &is_draining, err);
    }
    return status;
}

static enum status ask_about_node(struct remote *remote, const char *method, struct error *err)
{
    NodeQuery query = NODE_QUERY__INIT;
    query.node = remote->arguments->operands[0];
    return remote_request(remote, method, &query, err);
}

static enum status clear(struct remote *remote, struct error *err)
{
    return ask_about_node(remote, "Clear", err);
}

static enum status remove_node(struct remote *remote, struct error *err)
{
    return ask_about_node(remote, "RemoveNode", err);
}

const struct command command_cancel = {
    .name = "cancel",
    .usage = "JOB... [--force]",
    .summary = "stops jobs",
    .details =
        "Training stops after a checkpoint, however long that takes. A command gets SIGTERM, and SIGKILL\n"
        "after recovery.stop_timeout. What either has written is kept.",
    .flags = TAKES(FORCE) | TAKES(CLUSTER),
    .operand_count = 1,
    .takes_more_operands = true,
    .act = cancel_all,
    .names_jobs = NAMES_LIVE,
};

const struct command command_remove = {
    .name = "remove",
    .usage = "JOB...",
    .summary = "deletes jobs, with their results and code",
    .details =
        "Deletes a job that has ended, with its results, from the scheduler. Its checkpoint.dir is left alone.",
    .flags = TAKES(CLUSTER),
    .operand_count = 1,
    .takes_more_operands = true,
    .act = remove_all,
    .names_jobs = NAMES_ONLY,
};

const struct command command_scale = {
    .name = "scale",
    .usage = "JOB N",
    .summary = "sets how many workers an elastic job should have",
    .details =
        "Has an elastic job shrink to N workers, or grow to N as far as there is room. No step is lost.",
    .flags = TAKES(CLUSTER),
    .operand_count = 2,
    .act = scale,
    .names_jobs = NAMES_LIVE,
};

const struct command command_drain = {
    .name = "drain",
    .usage = "NODE [--undo]",
    .summary = "moves training off a node, and gives it no more work",
    .details =
        "Gives a node no more work, and returns once its training workers have handed their shards over.\n"
        "Actors, and commands of a fixed size, are left to finish.",
    .flags = TAKES(UNDO) | TAKES(CLUSTER),
    .operand_count = 1,
    .act = drain,
};

const struct command command_clear = {
    .name = "clear",
    .usage = "NODE",
    .summary = "forgets a node's failures, so that it is used again at once",
    .details =
        "Ends the back-off of a node that is avoided, as after a repair. `troupe nodes` says why one is.",
    .flags = TAKES(CLUSTER),
    .operand_count = 1,
    .act = clear,
};

const struct command command_remove_node = {
    .name = "remove-node",
    .usage = "NODE",
    .summary = "stops listing a node that is down",
    .details = "Forgets a node that is down. It can still join again.",
    .flags = TAKES(CLUSTER),
    .operand_count = 1,
    .act = remove_node,
};
