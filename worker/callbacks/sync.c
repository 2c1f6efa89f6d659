#include "worker/callbacks/sync.h"

#include "plugins/loader/kind.h"

#include <stdio.h>
#include <stdlib.h>

/* `counts` has the length of each worker's list. */
static enum status gather_lists(const struct requests *ours, const struct process_group *group,
                                const double *counts, size_t most, struct requests *out, struct error *err)
{
    struct request *all = memory_new(most * group->world_size, sizeof *all);
    for (size_t i = 0; i < ours->count; i++) {
        all[group->rank * most + i] = ours->items[i];
        all[group->rank * most + i].rank = (uint32_t)group->rank;
    }

    struct operation gather = {OPERATION_ALL_GATHER, ITEM_BYTE, all, .count = most * sizeof *all,
                               .is_on_host = true};
    enum status status = collective_run(group->collective, &gather, err);
    struct requests *by_rank = memory_new(group->world_size, sizeof *by_rank);
    for (size_t rank = 0; rank < group->world_size; rank++)
        by_rank[rank] = (struct requests){all + rank * most, (size_t)counts[rank]};
    if (status == STATUS_OK)
        requests_merge(by_rank, group->world_size, out);
    free(by_rank);
    free(all);
    return status;
}

/* Most hooks ask for nothing, so the workers first vote on how much there is. Whatever it returns, the caller
 * calls requests_free on *out. */
static enum status exchange(const struct hook_call *call, int hook, struct requests *out, struct error *err)
{
    struct elastic *engine = call->view->engine;
    struct process_group group = *elastic_group(engine);
    char name[96];
    snprintf(name, sizeof name, "the vote that follows %s", plugin_kind_callback.hooks[hook].name);
    double *counts = memory_new(group.world_size, sizeof *counts);
    counts[group.rank] = (double)call->requests.count;
    enum status status =
        elastic_vote(engine, STATUS_OK, &(struct ballot){name, counts, .count = group.world_size}, err);

    size_t most = 0;
    for (size_t rank = 0; status == STATUS_OK && rank < group.world_size; rank++)
        most = size_max(most, (size_t)counts[rank]);
    *out = (struct requests){0};
    if (most > 0) {
        elastic_keep_boundary(engine);
        status = gather_lists(&call->requests, &group, counts, most, out, err);
        status = elastic_vote(engine, status, &(struct ballot){.operation = name}, err);
    }
    free(counts);
    return status;
}

static void log_metric(const struct training_view *view, const struct request *request)
{
    MetricRecord metric = METRIC_RECORD__INIT;
    metric.step = request->step;
    metric.name = (char *)request->name;
    metric.value = request->value;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_METRIC;
    record.metric = &metric;
    run_state_record(view->run, view->engine, view->actor, &record);
    run_state_set_metric(view->run, request->name, request->value, request->step);
}

static void apply(const struct training_view *view, const struct request *request)
{
    TrainerState *state = view->run->state;
    switch (request->kind) {
    case REQUEST_METRIC:
        log_metric(view, request);
        break;
    case REQUEST_STOP:
        state->is_stopping = true;
        break;
    case REQUEST_CHECKPOINT:
        view->run->wants_checkpoint = true;
        break;
    case REQUEST_RATE:
        state->rate_case = TRAINER_STATE__RATE_LEARNING_RATE;
        state->learning_rate = request->value;
        break;
    }
}

enum status sync_requests(struct callbacks *callbacks, int hook, struct error *err)
{
    struct hook_call *call = &callbacks->call;
    struct requests all;
    const struct request *rate;
    enum status status = exchange(call, hook, &all, err);
    if (status == STATUS_OK)
        status = requests_find_rate(&all, &rate, err); /* to refuse two that differ */

    if (status == STATUS_OK) {
        for (size_t i = 0; i < all.count; i++)
            apply(call->view, &all.items[i]);
        call->requests.count = 0;
        call->view->run->synced_calls = call->number;
        call->view->run->owes_sync = false;
    }
    requests_free(&all);
    return status;
}

enum status sync_rate(struct callbacks *callbacks, int hook, double *rate, struct error *err)
{
    struct requests all;
    const struct request *found = NULL;
    enum status status = exchange(&callbacks->call, hook, &all, err);
    if (status == STATUS_OK)
        status = requests_find_rate(&all, &found, err);
    if (status == STATUS_OK && found)
        *rate = found->value;
    requests_free(&all);
    return status;
}
