#include "worker/train/metrics.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

/* One worker's metrics that are still to be published. An entry that has been used has no name. */
struct queue {
    struct metric *next, *end;
};

/* Takes the queue's first metric of that call and name, if it has one. */
static bool take_match(struct queue *queue, const struct metric *wanted, double *total)
{
    bool found = false;
    for (struct metric *metric = queue->next; !found && metric < queue->end && metric->call == wanted->call;
         metric++) {
        found = strcmp(metric->name, wanted->name) == 0;
        if (found) {
            *total += metric->value;
            metric->name[0] = '\0';
        }
    }
    while (queue->next < queue->end && !queue->next->name[0])
        queue->next++;
    return found;
}

static const struct metric *earliest(const struct queue *queues, size_t count)
{
    const struct metric *best = NULL;
    for (const struct queue *queue = queues; queue < queues + count; queue++)
        if (queue->next < queue->end && (!best || queue->next->call < best->call))
            best = queue->next;
    return best;
}

static void publish_means(struct queue *queues, size_t count, struct actor *actor)
{
    for (const struct metric *next; (next = earliest(queues, count));) {
        struct metric wanted = *next;
        double total = 0, workers = 0;
        for (size_t rank = 0; rank < count; rank++)
            workers += take_match(&queues[rank], &wanted, &total);

        MetricRecord metric = METRIC_RECORD__INIT;
        metric.step = wanted.step;
        metric.name = wanted.name;
        metric.value = total / workers;
        Record record = RECORD__INIT;
        record.kind_case = RECORD__KIND_METRIC;
        record.metric = &metric;
        actor_publish(actor, &record);
    }
}

static enum status gather(struct collective *group, void *parts, size_t bytes_each, struct error *err)
{
    return collective_run(
        group,
        &(struct operation){OPERATION_ALL_GATHER, ITEM_BYTE, parts, .count = bytes_each, .is_on_host = true},
        err);
}

enum status metrics_publish(struct metrics *metrics, struct collective *group, size_t rank, size_t world_size,
                            struct actor *actor, struct error *err)
{
    size_t *counts = memory_new(world_size, sizeof *counts), most = 0;
    counts[rank] = metrics->count;
    enum status status = gather(group, counts, sizeof *counts, err);
    for (size_t i = 0; i < world_size; i++)
        most = size_max(most, counts[i]);

    struct metric *all = memory_new(most * world_size, sizeof *all);
    for (size_t i = 0; i < metrics->count; i++)
        all[rank * most + i] = metrics->items[i];
    metrics_free(metrics);
    if (status == STATUS_OK)
        status = gather(group, all, most * sizeof *all, err);

    if (status == STATUS_OK && rank == 0) {
        struct queue *queues = memory_new(world_size, sizeof *queues);
        for (size_t i = 0; i < world_size; i++)
            queues[i] = (struct queue){all + i * most, all + i * most + counts[i]};
        publish_means(queues, world_size, actor);
        free(queues);
    }
    free(all);
    free(counts);
    return status;
}

void metrics_free(struct metrics *metrics)
{
    free(metrics->items);
    *metrics = (struct metrics){0};
}
