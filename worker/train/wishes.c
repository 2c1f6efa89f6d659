#include "worker/train/wishes.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdlib.h>
#include <string.h>

/* One worker's wishes that are still to be merged. An entry that has been used has no kind. */
struct queue {
    struct wish *next, *end;
};

/* Takes the queue's first wish that is like `wanted`, if it has one. */
static const struct wish *take_match(struct queue *queue, const struct wish *wanted)
{
    const struct wish *found = NULL;
    for (struct wish *wish = queue->next; !found && wish < queue->end && wish->call == wanted->call; wish++) {
        bool has_mean = wish->kind == WISH_METRIC;
        if (wish->kind == wanted->kind &&
            (has_mean ? strcmp(wish->name, wanted->name) == 0 : wish->rank == wanted->rank)) {
            wish->kind = 0;
            found = wish;
        }
    }
    while (queue->next < queue->end && !queue->next->kind)
        queue->next++;
    return found;
}

static const struct wish *earliest(const struct queue *queues, size_t count)
{
    const struct wish *best = NULL;
    for (const struct queue *queue = queues; queue < queues + count; queue++)
        if (queue->next < queue->end && (!best || queue->next->call < best->call))
            best = queue->next;
    return best;
}

/* Values that are all the same give that value, whatever their number, which their sum over it might not. */
static void merge(struct queue *queues, size_t count, struct wishes *out)
{
    for (const struct wish *next; (next = earliest(queues, count));) {
        struct wish wanted = *next;
        double total = 0, workers = 0;
        bool are_same = true;
        for (size_t rank = 0; rank < count; rank++) {
            const struct wish *match = take_match(&queues[rank], &wanted);
            total += match ? match->value : 0;
            workers += match != NULL;
            are_same &= !match || match->value == wanted.value;
        }

        wanted.value = are_same ? wanted.value : total / workers;
        *APPEND(out->items, out->count) = wanted;
    }
}

static enum status gather_lists(const struct wishes *ours, struct collective *group, size_t rank,
                                size_t world_size, const double *counts, size_t most, struct wishes *out,
                                struct error *err)
{
    struct wish *all = memory_new(most * world_size, sizeof *all);
    for (size_t i = 0; i < ours->count; i++) {
        all[rank * most + i] = ours->items[i];
        all[rank * most + i].rank = (uint32_t)rank;
    }

    struct operation gather = {OPERATION_ALL_GATHER, ITEM_BYTE, all, .count = most * sizeof *all,
                               .is_on_host = true};
    enum status status = collective_run(group, &gather, err);
    struct queue *queues = memory_new(world_size, sizeof *queues);
    for (size_t i = 0; i < world_size; i++)
        queues[i] = (struct queue){all + i * most, all + i * most + (size_t)counts[i]};
    if (status == STATUS_OK)
        merge(queues, world_size, out);
    free(queues);
    free(all);
    return status;
}

enum status wishes_gather(const struct wishes *ours, struct collective *group, size_t rank, size_t world_size,
                          const char *purpose, struct wishes *out, struct error *err)
{
    double *counts = memory_new(world_size, sizeof *counts);
    counts[rank] = (double)ours->count;
    struct operation sum = {OPERATION_ALL_REDUCE, ITEM_DOUBLE,        counts,
                            .count = world_size,  .is_on_host = true, .purpose = purpose};
    enum status status = collective_run(group, &sum, err);

    size_t most = 0;
    for (size_t i = 0; status == STATUS_OK && i < world_size; i++)
        most = size_max(most, (size_t)counts[i]);
    *out = (struct wishes){0};
    if (most > 0)
        status = gather_lists(ours, group, rank, world_size, counts, most, out, err);
    free(counts);
    return status;
}

enum status wishes_find_rate(const struct wishes *all, const struct wish **rate, struct error *err)
{
    *rate = NULL;
    for (const struct wish *wish = all->items; all->count > 0 && wish < all->items + all->count; wish++) {
        if (wish->kind != WISH_RATE)
            continue;
        if (*rate && (*rate)->call == wish->call && (*rate)->value != wish->value)
            return error_set(err, STATUS_UNANIMOUS,
                             "troupe_set_learning_rate: rank %u set %s, but rank %u set %s", (*rate)->rank,
                             phrase_number((*rate)->value).string, wish->rank,
                             phrase_number(wish->value).string);
        *rate = wish;
    }
    return STATUS_OK;
}

void wishes_keep(struct wishes *wishes, uint64_t after, uint64_t until)
{
    size_t kept = 0;
    for (size_t i = 0; i < wishes->count; i++)
        if (wishes->items[i].call > after && wishes->items[i].call <= until)
            wishes->items[kept++] = wishes->items[i];
    wishes->count = kept;
}

void wishes_free(struct wishes *wishes)
{
    free(wishes->items);
    *wishes = (struct wishes){0};
}
