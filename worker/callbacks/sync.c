#include "worker/callbacks/sync.h"

#include "plugins/loader/kind.h"

#include <stdio.h>
#include <stdlib.h>

/* `counts` has the length of each worker's list. */
static enum status gather_lists(const struct requests *ours, const struct process_group *group,
                                const double *counts, struct requests *out, struct error *err)
{
    struct text *packed = memory_new(group->world_size, sizeof *packed);
    requests_pack(ours, &packed[group->rank]);
    enum status status =
        process_group_all_gather(group, packed, "the sharing of the callbacks' requests", err);

    struct requests *by_rank = memory_new(group->world_size, sizeof *by_rank);
    for (uint32_t rank = 0; status == STATUS_OK && rank < group->world_size; rank++)
        by_rank[rank] = requests_unpack(&packed[rank], (size_t)counts[rank], rank);
    requests_merge(by_rank, group->world_size, out);

    for (size_t rank = 0; rank < group->world_size; rank++)
        text_free(&packed[rank]);
    free(by_rank);
    free(packed);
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

    bool has_any = false;
    for (size_t rank = 0; status == STATUS_OK && rank < group.world_size; rank++)
        has_any |= counts[rank] > 0;
    *out = (struct requests){0};
    if (has_any) {
        elastic_keep_boundary(engine);
        status = gather_lists(&call->requests, &group, counts, out, err);
        status = elastic_vote(engine, status, &(struct ballot){.operation = name}, err);
    }
    free(counts);
    return status;
}

static void log_metric(const struct training_view *view, const struct request *request)
{
    MetricRecord metric = METRIC_RECORD__INIT;
    metric.step = request->step;
    metric.name = request->name;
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
        requests_free(&call->requests);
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
