#include "rpc/client/library.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/numbers.h"
#include "rpc/client/watch.h"
#include "rpc/job/job.h"
#include "rpc/job/outputs.h"
#include "rpc/job/secrets.h"
#include "rpc/proto/message.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { NODE_TIMEOUT_MS = 10000, KILL_GRACE_MS = 1000, CANCEL_GRACE_MS = 5000 };

static _Thread_local struct error last_error;

static struct library *enter(troupe_cluster *cluster)
{
    struct library *library = CONTAINER_OF(cluster, struct library, handle);
    loop_lock(library->client.loop);
    return library;
}

static troupe_status leave(struct library *library, enum status status)
{
    loop_unlock(library->client.loop);
    return status == STATUS_OK ? TROUPE_OK : TROUPE_FAILED;
}

static troupe_status time_out(struct library *library, int64_t timeout)
{
    leave(library, STATUS_OK);
    error_format(&last_error, "timed out after %lld ms", (long long)timeout);
    return TROUPE_TIMED_OUT;
}

static int64_t deadline_after(int64_t timeout)
{
    return timeout < 0 || timeout > INT64_MAX / 2 ? LOOP_FOR_EVER : clock_milliseconds() + timeout;
}

static const char *get_error(troupe_cluster *cluster)
{
    (void)cluster;
    return last_error.message;
}

static void disconnect(troupe_cluster *cluster)
{
    struct library *library = enter(cluster);
    if (library->is_borrowed) {
        leave(library, STATUS_OK);
        return;
    }
    library_close(library);
    loop_destroy(library->client.loop);
    free(library);
}

/* Actors and groups */

static void claim_lease(void *context, struct stream *stream)
{
    LeaseHello hello = LEASE_HELLO__INIT;
    hello.id = ((struct library *)context)->identity;
    stream_send(stream, &hello);
}

static void copy_list(const char *const *list, char ***items, size_t *count)
{
    for (; list && *list; list++)
        *APPEND(*items, *count) = string_copy(*list);
}

Submission *submission_of_seats(JobKind kind, const troupe_group_spec *seats, int32_t max_restarts)
{
    Submission *submission = message_create(&submission__descriptor);
    JobSpec *spec = submission->spec = message_create(&job_spec__descriptor);
    submission->kind = kind;
    spec->workers = message_create(&workers_spec__descriptor);
    spec->workers->min = spec->workers->max = seats->seats;
    spec->resources = message_create(&resources_spec__descriptor);
    spec->resources->cpus = seats->cpus;
    spec->resources->gpus = seats->gpus;
    spec->recovery = message_create(&recovery_spec__descriptor);
    spec->recovery->timeout = NODE_TIMEOUT_MS;
    spec->recovery->stop_timeout = CANCEL_GRACE_MS;
    spec->recovery->stall_timeout = NODE_TIMEOUT_MS; /* which only training uses */
    spec->recovery->max_restarts = max_restarts;
    spec->placement = string_copy(seats->placement ? seats->placement : "pack");
    copy_list(seats->labels, &spec->labels, &spec->n_labels);
    return submission;
}

void library_hold_lease(struct library *library)
{
    if (!library->lease)
        library->lease =
            reliable_stream_open(library->client.loop, &library->client.contact,
                                 &(struct reliable_stream_settings){"Lease", INT64_MAX, INT64_MAX,
                                                                    claim_lease, .context = library});
}

/* Takes the submission. */
static troupe_status submit_owned(troupe_cluster *cluster, Submission *submission, bool is_detached,
                                  troupe_id *id)
{
    struct library *library = enter(cluster);
    submission->lease = is_detached ? 0 : library->identity;
    if (!is_detached)
        library_hold_lease(library);

    enum status status = client_submit(&library->client, submission, id, &last_error);
    message_free(submission);
    return leave(library, status);
}

static void describe_class(const troupe_actor_spec *actor, JobSpec *spec)
{
    PluginSpec *class = spec->model = message_create(&plugin_spec__descriptor);
    class->plugin = path_absolute(actor->plugin);
    spec->folder = path_folder(class->plugin);
    if (*actor->plugin != '/')
        *APPEND(spec->relative, spec->n_relative) = string_copy(class->plugin);

    for (const char *const *text = actor->options; text && *text; text++) {
        size_t length = strcspn(*text, "=");
        OptionSpec *option = *APPEND(class->options, class->n_options) =
            message_create(&option_spec__descriptor);
        option->name = string_format("%.*s", (int)length, *text);
        if ((*text)[length])
            *APPEND(option->values, option->n_values) = string_copy(*text + length + 1);
    }
}

/* A program built against an older header has a shorter spec, here and below. */
static troupe_status spawn(troupe_cluster *cluster, const troupe_actor_spec *given, size_t size,
                           troupe_id *id)
{
    troupe_actor_spec actor = {0};
    memcpy(&actor, given, size_min(size, sizeof actor));
    if (!actor.plugin || !*actor.plugin)
        return error_set(&last_error, TROUPE_FAILED, "an actor needs a plugin");

    troupe_group_spec seat = {1, actor.cpus, actor.gpus, .labels = actor.labels};
    Submission *submission = submission_of_seats(JOB_KIND__ACTOR, &seat, actor.max_restarts);
    submission->group = actor.group;
    submission->spec->name = string_copy(actor.name ? actor.name : "");
    describe_class(&actor, submission->spec);
    return submit_owned(cluster, submission, actor.is_detached, id);
}

static troupe_status reserve(troupe_cluster *cluster, const troupe_group_spec *given, size_t size,
                             troupe_id *id)
{
    troupe_group_spec group = {0};
    memcpy(&group, given, size_min(size, sizeof group));
    return submit_owned(cluster, submission_of_seats(JOB_KIND__GROUP, &group, 0), group.is_detached, id);
}

static troupe_status find(troupe_cluster *cluster, const char *name, troupe_id *id)
{
    struct library *library = enter(cluster);
    LocateRequest request = LOCATE_REQUEST__INIT;
    request.name = (char *)name;
    struct replies replies;
    enum status status = client_ask(&library->client, "Locate", &request, 1, &replies, &last_error);
    if (status == STATUS_OK)
        *id = ((const Location *)replies.items[0])->job;
    replies_free(&replies);
    return leave(library, status);
}

static troupe_status kill_actor(troupe_cluster *cluster, troupe_id id)
{
    struct library *library = enter(cluster);
    Cancellation request = CANCELLATION__INIT;
    request.job = id;
    request.reason = "it was killed with troupe_kill";
    request.grace_ms = KILL_GRACE_MS;

    struct replies replies;
    struct watching watching = {id, .follows = true};
    enum status status = client_ask(&library->client, "Cancel", &request, 1, &replies, &last_error);
    if (status == STATUS_OK)
        status = client_watch(&library->client, &watching, &last_error);
    replies_free(&replies);
    message_free(watching.info);
    return leave(library, status);
}

/* Calls */

static troupe_future *invoke(troupe_cluster *cluster, troupe_id actor, const char *method,
                             const void *argument, size_t size)
{
    struct library *library = enter(cluster);
    troupe_future *future = proxy_table_call(&library->proxy_table, actor, method, argument, size);
    leave(library, STATUS_OK);
    return future;
}

static void interrupt(troupe_cluster *cluster, troupe_id actor, const void *note, size_t size)
{
    struct library *library = enter(cluster);
    proxy_table_interrupt(&library->proxy_table, actor, note, size);
    leave(library, STATUS_OK);
}

static troupe_status get(troupe_cluster *cluster, troupe_future *future, int64_t timeout, const void **result,
                         size_t *size)
{
    struct library *library = enter(cluster);
    if (!loop_await_flag(library->client.loop, &future->is_done, deadline_after(timeout)))
        return time_out(library, timeout);
    if (future->has_failed)
        return leave(library, error_set(&last_error, STATUS_FAILED, "%s", text_string(&future->data)));

    if (result)
        *result = text_string(&future->data);
    if (size)
        *size = future->data.length;
    return leave(library, STATUS_OK);
}

struct wait_set {
    troupe_future *const *futures;
    size_t count, done;
};

static bool is_any_done(void *context)
{
    struct wait_set *wait_set = context;
    for (wait_set->done = 0; wait_set->done < wait_set->count; wait_set->done++)
        if (wait_set->futures[wait_set->done] && wait_set->futures[wait_set->done]->is_done)
            return true;
    return false;
}

static troupe_status wait_any(troupe_cluster *cluster, troupe_future *const *futures, size_t count,
                              int64_t timeout, size_t *index)
{
    while (count > 0 && !futures[count - 1])
        count--;
    if (count == 0)
        return error_set(&last_error, TROUPE_FAILED, "there is no future to wait for");

    struct library *library = enter(cluster);
    struct wait_set wait_set = {futures, count, 0};
    if (!loop_await(library->client.loop, is_any_done, &wait_set, deadline_after(timeout)))
        return time_out(library, timeout);
    *index = wait_set.done;
    return leave(library, STATUS_OK);
}

static void release(troupe_cluster *cluster, troupe_future *future)
{
    struct library *library = enter(cluster);
    if (future)
        future_release(future);
    leave(library, STATUS_OK);
}

/* Jobs */

static troupe_status submit(troupe_cluster *cluster, const char *file, const char *const *settings,
                            troupe_id *id)
{
    struct job_text text = {.path = file, .settings = settings};
    while (settings && settings[text.setting_count])
        text.setting_count++;
    struct diagnostics diagnostics = {0};
    JobSpec *spec = job_read(text, &diagnostics);
    if (spec)
        secrets_take(spec, &diagnostics);
    enum status status = diagnostics_status(&diagnostics, &last_error);
    diagnostics_free(&diagnostics);

    struct library *library = enter(cluster);
    Submission *submission = status == STATUS_OK ? submission_of_job(spec, spec) : NULL;
    if (submission)
        status = client_submit(&library->client, submission, id, &last_error);
    message_free(submission);
    message_free(spec);
    return leave(library, status);
}

static troupe_status await_job(troupe_cluster *cluster, troupe_id job, int64_t timeout)
{
    enum { MIN_MS = 250 }; /* long enough to learn that a job has already ended */
    struct library *library = enter(cluster);
    struct watching watching = {job, .deadline =
                                         deadline_after(timeout >= 0 && timeout < MIN_MS ? MIN_MS : timeout)};
    enum status status = client_await_job(&library->client, &watching, &last_error);
    return status == STATUS_INTERRUPTED && watching.outcome == STATUS_OK ? time_out(library, timeout)
                                                                         : leave(library, status);
}

static void keep_line(void *context, uint32_t journal, const char *text, size_t length)
{
    (void)journal;
    text_append(context, text, length - 1);
    text_append(context, "", 1);
}

/* `read` runs without the lock, so it may use the cluster. */
static troupe_status read_events(troupe_cluster *cluster, troupe_id job, troupe_event_reader *read,
                                 void *context)
{
    struct library *library = enter(cluster);
    struct text lines = {0};
    struct watching watching = {job, JOURNAL_EVENTS, JOURNAL_FIRST_LOG, .line = keep_line, .context = &lines};
    troupe_status status = leave(library, client_watch(&library->client, &watching, &last_error));
    for (size_t at = 0; status == TROUPE_OK && at < lines.length; at += strlen(lines.data + at) + 1)
        read(context, lines.data + at);
    text_free(&lines);
    message_free(watching.info);
    return status;
}

struct metric_search {
    const char *name;
    double *value;
    bool is_found;
};

static void look_for_metric(void *context, const char *json)
{
    struct metric_search *search = context;
    json_t *event = json_loads(json, 0, NULL);
    const char *metric = json_string_value(json_object_get(event, "name"));
    const json_t *value =
        json_object_get(event, metric && strcmp(metric, search->name) == 0 ? "value" : search->name);
    if (json_is_number(value))
        *search->value = json_number_value(value);
    search->is_found |= json_is_number(value);
    json_decref(event);
}

static troupe_status read_metric(troupe_cluster *cluster, troupe_id job, const char *name, double *value)
{
    struct metric_search search = {name, value, false};
    troupe_status status = read_events(cluster, job, look_for_metric, &search);
    if (status == TROUPE_OK && !search.is_found)
        return error_set(&last_error, TROUPE_FAILED, "job %u has reported no %s", job,
                         format_quoted(name).string);
    return status;
}

void library_open(struct library *library, struct loop *loop, const struct contact *contact)
{
    static const troupe_cluster_api api = {get_error,  disconnect, spawn,     reserve,     find,
                                           kill_actor, invoke,     interrupt, get,         wait_any,
                                           release,    submit,     await_job, read_events, read_metric};
    *library = (struct library){{&api},
                                {.loop = loop, .contact = *contact},
                                {.client = &library->client},
                                .identity = random_identity()};
}

void library_close(struct library *library)
{
    reliable_stream_close(library->lease);
    proxy_table_free(&library->proxy_table);
    channel_destroy(library->client.channel);
    library->client.channel = NULL;
}
