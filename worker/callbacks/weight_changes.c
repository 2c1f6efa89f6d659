#include "worker/callbacks/weight_changes.h"

#include "base/memory.h"
#include "rpc/proto/message.h"
#include "worker/zero/exchange.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* The list */

enum status weight_changes_add(struct weight_changes *changes, const struct weight_change *change,
                               struct error *err)
{
    size_t bytes = change->count * sizeof(float);
    float *values = change->values ? malloc(bytes) : NULL;
    if (change->values && !values)
        return error_set(err, STATUS_NO_MEMORY, "no memory for a copy of %s", format_bytes(bytes).string);

    struct weight_change *added = APPEND(changes->items, changes->count);
    *added = *change;
    added->values = values ? memcpy(values, change->values, bytes) : NULL;
    return STATUS_OK;
}

const float *weight_changes_find(const struct weight_changes *changes, size_t tensor)
{
    for (size_t i = changes->count; i-- > 0;)
        if (changes->items[i].values && changes->items[i].index == tensor)
            return changes->items[i].values;
    return NULL;
}

bool weight_changes_have_swap(const struct weight_changes *changes, uint64_t after)
{
    for (size_t i = 0; i < changes->count; i++)
        if (!changes->items[i].values && changes->items[i].call > after)
            return true;
    return false;
}

void weight_changes_keep(struct weight_changes *changes, uint64_t until)
{
    while (changes->count > 0 && changes->items[changes->count - 1].call > until)
        free(changes->items[--changes->count].values);
}

void weight_changes_free(struct weight_changes *changes)
{
    for (size_t i = 0; i < changes->count; i++)
        free(changes->items[i].values);
    free(changes->items);
    *changes = (struct weight_changes){0};
}

/* Applying it */

/* It fits in a double. */
static uint64_t digest_of(const struct weight_change *items, size_t count)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < count; i++)
        digest =
            XXH3_64bits_withSeed(items[i].values, items[i].count * sizeof(float), digest + items[i].index);
    return digest >> 12;
}

static enum status agree(const struct weight_change *items, size_t count, struct elastic *engine,
                         struct error *err)
{
    struct process_group group = *elastic_group(engine);
    char origin[sizeof items->origin]; /* a regroup may replace the list */
    memcpy(origin, items->origin, sizeof origin);
    double *digests = memory_new(group.world_size, sizeof *digests);
    digests[group.rank] = (double)digest_of(items, count);

    enum status status =
        elastic_vote(engine, STATUS_OK, &(struct ballot){origin, digests, .count = group.world_size}, err);
    for (size_t rank = 1; status == STATUS_OK && rank < group.world_size; rank++)
        if (digests[rank] != digests[0])
            status = error_set(err, STATUS_UNANIMOUS,
                               "%s: ranks 0 and %zu changed the weights in different ways; every worker must "
                               "write the same values to the same parameters",
                               origin, rank);
    free(digests);
    return status;
}

/* Arrays that were swapped in after this one are taken out first, and put in again afterwards. */
static enum status swap(const struct shard_store *store, uint32_t array, RunState *run, struct error *err)
{
    size_t at = 0;
    while (at < run->n_swapped && run->swapped[at] != array)
        at++;
    if (at == run->n_swapped) {
        *MESSAGE_APPEND(run, swapped) = array;
        return shard_store_swap(store, array, err);
    }

    enum status status = STATUS_OK;
    for (size_t i = run->n_swapped; status == STATUS_OK && i-- > at;)
        status = shard_store_swap(store, run->swapped[i], err);
    run->n_swapped--;
    for (size_t i = at; status == STATUS_OK && i < run->n_swapped; i++) {
        run->swapped[i] = run->swapped[i + 1];
        status = shard_store_swap(store, run->swapped[i], err);
    }
    return status;
}

/* End hooks fire in the order of start hooks, so two callbacks would each put back the other's weights. */
static enum status write_tensor(const struct shard_store *store, const struct weight_change *change,
                                const RunState *run, struct error *err)
{
    size_t array = run->n_swapped > 0 ? run->swapped[run->n_swapped - 1] : 0;
    bool is_own = array - change->own_arrays.first < change->own_arrays.count;
    if (change->is_in_validation && run->n_swapped > 0 && !is_own)
        return error_set(err, STATUS_UNANIMOUS,
                         "%s: another callback has swapped its tensor state in for this validation; "
                         "use only one of the two, or let both swap",
                         change->origin);
    return shard_store_write(store, change->index, change->values, err);
}

enum status weight_changes_apply(struct weight_changes *changes, uint64_t call, struct elastic *engine,
                                 RunState *run, struct error *err)
{
    size_t due = 0;
    while (due < changes->count && changes->items[due].call <= call)
        due++;
    enum status status = agree(changes->items, due, engine, err);
    if (status != STATUS_OK)
        return status;

    const struct shard_store *store = &elastic_replica(engine)->store;
    for (struct weight_change *change = changes->items; change < changes->items + due; change++) {
        if (status == STATUS_OK)
            status = change->values ? write_tensor(store, change, run, err)
                                    : swap(store, (uint32_t)change->index, run, err);
        free(change->values);
    }
    run->changed_at_call = call;
    run->has_changed_weights = true;
    changes->count -= due;
    memmove(changes->items, changes->items + due, changes->count * sizeof *changes->items);

    if (store->partition->sharding->update_rounds) /* so the gather leaves that to the update */
        parameters_take_own_weights(store);
    return status;
}

/* Between the workers of one job, each change travels as it lies in memory, and then its values. */

enum status weight_changes_save(const struct weight_changes *changes, struct state_files *files,
                                struct error *err)
{
    enum status status = changes->count > 0 ? state_files_add(files, err) : STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < changes->count; i++) {
        const struct weight_change *change = &changes->items[i];
        status = state_files_append(files, change, sizeof *change, err);
        if (status == STATUS_OK)
            status = state_files_append(files, change->values, change->count * sizeof(float), err);
    }
    return status;
}

enum status weight_changes_load(struct weight_changes *changes, struct mapping saved, struct error *err)
{
    weight_changes_free(changes);
    enum status status = STATUS_OK;
    for (size_t at = 0; status == STATUS_OK && at < saved.size;) {
        struct weight_change change;
        memcpy(&change, saved.bytes + at, sizeof change);
        at += sizeof change;
        change.values = change.count > 0 ? (void *)(saved.bytes + at) : NULL;
        at += change.count * sizeof(float);
        status = weight_changes_add(changes, &change, err);
    }
    return status;
}
