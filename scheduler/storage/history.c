#include "scheduler/storage/history.h"

#include "base/string_list.h"
#include "rpc/job/owner_settings.h"
#include "rpc/proto/message.h"
#include "scheduler/storage/statement.h"

#include <string.h>

static const char *const final_states[] = {"succeeded", "failed", "cancelled"};

/* NULL if it is damaged. */
static JobUpdate *unpack(ProtobufCBinaryData bytes)
{
    JobUpdate *update = message_unpack(&job_update__descriptor, bytes);
    if (update && update->info)
        return update;
    message_free(update);
    return NULL;
}

static enum status insert(struct store *store, int64_t id, const JobUpdate *update, struct error *err)
{
    const JobInfo *info = update->info;
    bool is_actor = strcmp(info->kind, "actor") == 0 || strcmp(info->kind, "group") == 0;
    return store_run(
        store,
        (struct statement){
            "INSERT INTO history VALUES (:number, :last, :owner, :name, :value, :time, :message)", info->name,
            info->state, info->owner, id, is_actor, info->ended, .message = update},
        err);
}

enum status history_add(struct store *store, uint32_t id, const JobUpdate *update, struct error *err)
{
    enum status status = store_remove_job(store, id, err);
    return status == STATUS_OK ? insert(store, id, update, err) : status;
}

static enum status refuse_damaged(int64_t id, struct error *err)
{
    return error_set(err, STATUS_FAILED, "the record of job %lld in " STORE_FILE_NAME " is damaged",
                     (long long)id);
}

enum status history_migrate(void *store, int64_t id, const ProtobufCBinaryData blobs[2], struct error *err)
{
    JobUpdate *update = unpack(blobs[0]);
    if (!update)
        return refuse_damaged(id, err);

    update->info->owner = string_copy(OWNER_OF_CLUSTER);
    enum status status = insert(store, id, update, err);
    message_free(update);
    return status;
}

static enum status take_update(void *out, int64_t id, const ProtobufCBinaryData blobs[2], struct error *err)
{
    *(JobUpdate **)out = unpack(blobs[0]);
    return *(JobUpdate **)out ? STATUS_OK : refuse_damaged(id, err);
}

enum status history_find(struct store *store, uint32_t id, JobUpdate **out, struct error *err)
{
    *out = NULL;
    return store_run(store,
                     (struct statement){"SELECT id, news FROM history WHERE id = :number", .number = id,
                                        .read = take_update, .context = out},
                     err);
}

/* Searching */

bool filter_takes_name(const JobFilter *filter, const char *name)
{
    return !*filter->name || strcmp(filter->name, name) == 0 ||
           (filter->name_is_glob && glob_matches(filter->name, name));
}

bool filter_takes_state(const JobFilter *filter, const char *state)
{
    return filter->n_states == 0 || strings_have(&(struct strings){filter->states, filter->n_states}, state);
}

/* Runs "`before` WHERE <the filter> `after`". The statement's `value` lists the states. */
static enum status run_filtered(struct store *store, const JobFilter *filter, const char *before,
                                const char *after, struct statement statement, struct error *err)
{
    struct text sql = {0};
    text_printf(&sql, "%s WHERE is_actor = %d AND ended >= :time", before, filter->of_actors != 0);
    if (*filter->owner)
        text_printf(&sql, " AND owner = :owner");
    if (*filter->name)
        text_printf(&sql, " AND (name = :name%s)", filter->name_is_glob ? " OR name GLOB :name" : "");
    text_printf(&sql, " AND instr(:value, state) %s", after);

    statement.sql = sql.data;
    statement.name = filter->name;
    statement.owner = filter->owner;
    statement.time = filter->since;
    enum status status = store_run(store, statement, err);
    text_free(&sql);
    return status;
}

struct search {
    JobList *out;
    uint32_t left;
};

static enum status take_row(void *context, int64_t id, const ProtobufCBinaryData blobs[2], struct error *err)
{
    (void)err;
    struct search *search = context;
    JobUpdate *update = unpack(blobs[0]);
    if (update) {
        *APPEND(search->out->jobs, search->out->n_jobs) = update->info;
        update->info = NULL;
    }
    search->out->ended_before = --search->left == 0 ? (uint32_t)id : 0;
    message_free(update);
    return STATUS_OK;
}

enum status history_search(struct store *store, const JobFilter *filter, JobList *out, struct error *err)
{
    struct text states = {0};
    for (size_t i = 0; i < COUNT_OF(final_states); i++)
        if (filter_takes_state(filter, final_states[i]))
            text_printf(&states, "%s ", final_states[i]);

    struct statement statement = {.value = states.data,
                                  .number = filter->ended_before ? filter->ended_before : INT64_MAX,
                                  .last = filter->max_ended,
                                  .read = take_row,
                                  .context = &(struct search){out, filter->max_ended}};
    enum status status = states.length == 0
                             ? STATUS_OK
                             : run_filtered(store, filter, "SELECT id, news FROM history",
                                            "AND id < :number ORDER BY id DESC LIMIT :last", statement, err);
    text_free(&states);
    return status;
}

enum status history_count(struct store *store, const JobFilter *filter, const char *state, int64_t *count,
                          struct error *err)
{
    return run_filtered(store, filter, "SELECT count(*) FROM history", "",
                        (struct statement){.value = state, .read = store_take_number, .context = count}, err);
}

enum status history_read_oldest(struct store *store, bool of_actors, int64_t newer, store_reader *read,
                                void *context, struct error *err)
{
    return store_run(store,
                     (struct statement){"SELECT id FROM history WHERE is_actor = :number "
                                        "ORDER BY ended DESC, id DESC LIMIT -1 OFFSET :last",
                                        .number = of_actors, .last = newer, .read = read, .context = context},
                     err);
}
