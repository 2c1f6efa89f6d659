#include "worker/callbacks/requests.h"

#include "base/memory.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The requests as they lie in memory, and then their names. */
void requests_pack(const struct requests *requests, struct text *out)
{
    if (requests->count > 0)
        text_append(out, requests->items, requests->count * sizeof *requests->items);
    for (size_t i = 0; i < requests->count; i++)
        text_append(out, requests->items[i].name, strlen(requests->items[i].name) + 1);
}

struct requests requests_unpack(struct text *packed, size_t count, uint32_t rank)
{
    struct requests requests = {(void *)packed->data, count};
    for (size_t i = 0, at = count * sizeof *requests.items; i < count; i++) {
        requests.items[i].rank = rank;
        requests.items[i].name = packed->data + at;
        at += strlen(packed->data + at) + 1;
    }
    return requests;
}

/* Takes the list's first request that is like `wanted`, if it has one. A request that has been taken has no
 * kind, and the list shrinks past those at its front. */
static const struct request *take_match(struct requests *list, const struct request *wanted)
{
    const struct request *found = NULL;
    for (size_t i = 0; !found && i < list->count && list->items[i].call == wanted->call; i++) {
        struct request *request = &list->items[i];
        bool has_mean = request->kind == REQUEST_METRIC;
        if (request->kind == wanted->kind &&
            (has_mean ? strcmp(request->name, wanted->name) == 0 : request->rank == wanted->rank)) {
            request->kind = 0;
            found = request;
        }
    }
    for (; list->count > 0 && !list->items->kind; list->count--)
        list->items++;
    return found;
}

static const struct request *earliest(const struct requests *lists, size_t count)
{
    const struct request *best = NULL;
    for (const struct requests *list = lists; list < lists + count; list++)
        if (list->count > 0 && (!best || list->items->call < best->call))
            best = list->items;
    return best;
}

/* Values that are all the same give that value, whatever their number, which their sum over it might not. */
void requests_merge(struct requests *by_rank, size_t world_size, struct requests *out)
{
    for (const struct request *next; (next = earliest(by_rank, world_size));) {
        struct request wanted = *next;
        double total = 0, workers = 0;
        bool are_same = true;
        for (size_t rank = 0; rank < world_size; rank++) {
            const struct request *match = take_match(&by_rank[rank], &wanted);
            total += match ? match->value : 0;
            workers += match != NULL;
            are_same &= !match || match->value == wanted.value;
        }

        wanted.value = are_same ? wanted.value : total / workers;
        wanted.name = string_copy(wanted.name);
        *APPEND(out->items, out->count) = wanted;
    }
}

size_t requests_count(const struct requests *requests, enum request_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < requests->count; i++)
        count += requests->items[i].kind == kind;
    return count;
}

enum status requests_find_rate(const struct requests *all, const struct request **rate, struct error *err)
{
    *rate = NULL;
    for (size_t i = 0; i < all->count; i++) {
        const struct request *request = &all->items[i];
        if (request->kind != REQUEST_RATE)
            continue;
        if (*rate && (*rate)->call == request->call && (*rate)->value != request->value)
            return error_set(err, STATUS_UNANIMOUS,
                             "troupe_set_learning_rate: rank %u set %s, but rank %u set %s", (*rate)->rank,
                             format_number((*rate)->value).string, request->rank,
                             format_number(request->value).string);
        *rate = request;
    }
    return STATUS_OK;
}

void requests_keep(struct requests *requests, uint64_t after, uint64_t until)
{
    size_t kept = 0;
    for (size_t i = 0; i < requests->count; i++) {
        if (requests->items[i].call > after && requests->items[i].call <= until)
            requests->items[kept++] = requests->items[i];
        else
            free(requests->items[i].name);
    }
    requests->count = kept;
}

void requests_free(struct requests *requests)
{
    requests_keep(requests, 0, 0);
    free(requests->items);
    *requests = (struct requests){0};
}
