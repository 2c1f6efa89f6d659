#include "worker/node/tenant.h"

#include "base/clock.h"
#include "rpc/files/blobs.h"
#include "rpc/proto/message.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    OUTPUT_BYTES = 64 << 10,       /* a pipe's capacity */
    IN_FLIGHT_BYTES = 4 << 20,     /* past it, a worker that prints waits for the scheduler */
    MOST_SPOOLED_BYTES = 64 << 20, /* past it, with the scheduler away, output is dropped */
    FIRST_PORT = 20000,            /* up to where Linux begins to pick ports itself */
    PORT_COUNT = 12768,
};

static uint64_t report(struct tenant *tenant, NodeReport *message)
{
    struct text packed = {0};
    message->actor = tenant->order->actor;
    message_pack(message, &packed);
    uint64_t number = tenant->agent->line ? line_send(tenant->agent->line, &packed) : 0;
    text_free(&packed);
    return number;
}

static bool is_congested(const struct agent *agent)
{
    return agent->line && line_backlog(agent->line) >= IN_FLIGHT_BYTES;
}

struct tenant *tenant_find(const struct agent *agent, const ActorId *id)
{
    struct tenant *tenant = agent->tenants;
    while (tenant && (tenant->order->actor->job != id->job || tenant->order->actor->worker != id->worker))
        tenant = tenant->next;
    return tenant;
}

/* Output */

static void report_output(struct tenant *tenant, ProtobufCBinaryData text, bool is_stderr)
{
    Output output = OUTPUT__INIT;
    output.text = text;
    output.is_stderr = is_stderr;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_OUTPUT;
    message.output = &output;
    report(tenant, &message);
}

static void forward_output(void *context)
{
    static char notice[] = "\n[troupe: output was dropped here, while the scheduler was away]\n";
    struct spout *spout = context;
    const struct agent *agent = spout->tenant->agent;
    bool is_stderr = spout != spout->tenant->spouts,
         is_full = agent->line && line_backlog(agent->line) >= MOST_SPOOLED_BYTES;
    uint8_t buffer[OUTPUT_BYTES];
    ssize_t length = read(spout->tenant->child->outputs[is_stderr], buffer, sizeof buffer);
    if (length > 0 && !is_full)
        report_output(spout->tenant, (ProtobufCBinaryData){(size_t)length, buffer}, is_stderr);
    else if (length > 0 && !spout->has_dropped)
        report_output(spout->tenant, (ProtobufCBinaryData){sizeof notice - 1, (uint8_t *)notice}, is_stderr);
    spout->has_dropped = is_full;

    spout->has_ended = length == 0;
    if (spout->has_ended || (is_congested(agent) && line_is_up(agent->line))) {
        watch_stop(spout->watch);
        spout->watch = NULL;
    }
}

/* One that cannot be watched now is tried again after the next heartbeat. */
static void watch_outputs(struct tenant *tenant)
{
    struct error ignored;
    for (size_t i = 0; i < COUNT_OF(tenant->spouts); i++)
        if (tenant->child->outputs[i] >= 0 && !tenant->spouts[i].watch && !tenant->spouts[i].has_ended)
            watch_start(tenant->agent->client.loop, tenant->child->outputs[i], forward_output,
                        &tenant->spouts[i], &tenant->spouts[i].watch, &ignored);
}

/* Leaving */

static void remove_lodging(struct agent *agent, struct lodging *lodging)
{
    struct lodging **link = &agent->lodgings;
    while (*link != lodging)
        link = &(*link)->next;
    *link = lodging->next;
    path_remove(lodging->folder);
    free(lodging->folder);
    free(lodging);
}

static void send_harvest(struct tenant *tenant)
{
    struct error err;
    while (!chunk_reader_is_done(&tenant->harvest) && !is_congested(tenant->agent)) {
        FileChunk chunk;
        NodeReport message = NODE_REPORT__INIT;
        message.kind_case = NODE_REPORT__KIND_FILE;
        message.file = &chunk;
        if (chunk_read(&tenant->harvest, &chunk, &err) == STATUS_OK && *chunk.name)
            report(tenant, &message);
    }
    if (!chunk_reader_is_done(&tenant->harvest))
        return;

    ActorExit exit = ACTOR_EXIT__INIT;
    exit.fault = (char *)text_string(&tenant->fault);
    exit.exit_code = tenant->exit_code;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_EXIT;
    message.exit = &exit;
    tenant->exit_number = report(tenant, &message);
    tenant->state = TENANT_GONE;

    struct lodging *lodging = tenant->lodging;
    if (lodging)
        lodging->idle_since = clock_milliseconds();
    if (lodging && --lodging->users == 0 && !tenant->order->may_restart)
        remove_lodging(tenant->agent, lodging);
}

static bool is_last_to_leave(const struct tenant *tenant)
{
    for (const struct tenant *other = tenant->agent->tenants; other; other = other->next)
        if (other != tenant && other->lodging == tenant->lodging && other->state == TENANT_RUNNING)
            return false;
    return true;
}

static void depart(struct tenant *tenant)
{
    struct text notes = {0};
    if (tenant->child && tenant->lodging && tenant->order->n_command > 0 && tenant->agent->line &&
        is_last_to_leave(tenant))
        lodging_list_changes(tenant->lodging, &tenant->harvest, &notes);
    if (notes.length > 0)
        report_output(tenant, message_bytes(&notes), true);
    text_free(&notes);

    child_destroy(tenant->child);
    tenant->child = NULL;
    tenant->state = TENANT_DEPARTING;
    send_harvest(tenant);
}

static void turn_away(struct tenant *tenant, const char *why)
{
    enum { NOT_RUN = 127 }; /* as a shell has it */
    text_printf(&tenant->fault, "did not start on node %s: %s", tenant->agent->settings->name, why);
    tenant->exit_code = NOT_RUN;
    depart(tenant);
}

static void bury(struct tenant *tenant, int wait_status)
{
    for (size_t i = 0; i < COUNT_OF(tenant->spouts); i++) {
        if (tenant->child->outputs[i] >= 0)
            forward_output(&tenant->spouts[i]);
        watch_stop(tenant->spouts[i].watch);
    }
    tenant->exit_code = child_judge(tenant->child, wait_status, &tenant->fault);
    depart(tenant);
}

void tenants_bury(struct agent *agent)
{
    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        bool any_runs = false;
        for (struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next) {
            if (tenant->child && tenant->child->keeper == pid)
                bury(tenant, wait_status);
            any_runs |= tenant->child != NULL;
        }
        if (!any_runs) /* whoever is left had a keeper that was killed */
            process_kill_descendants();
    }
}

void tenant_stop(struct tenant *tenant, int64_t grace_ms)
{
    if (tenant->state == TENANT_RUNNING)
        child_stop(tenant->child, grace_ms);
    else if (tenant->state == TENANT_ARRIVING)
        depart(tenant);
}

static void remove_first(struct tenant **link)
{
    struct tenant *tenant = *link;
    *link = tenant->next;
    child_destroy(tenant->child);
    chunk_reader_free(&tenant->harvest);
    text_free(&tenant->fault);
    message_free(tenant->order);
    free(tenant);
}

void tenants_forget(struct agent *agent, uint64_t acknowledged)
{
    for (struct tenant **link = &agent->tenants; *link;) {
        if ((*link)->state == TENANT_GONE && (*link)->exit_number <= acknowledged)
            remove_first(link);
        else
            link = &(*link)->next;
    }
}

void tenants_sweep(struct agent *agent, int64_t idle_ms)
{
    for (struct lodging *lodging = agent->lodgings, *next; lodging; lodging = next) {
        next = lodging->next;
        if (lodging->users == 0 && clock_milliseconds() - lodging->idle_since >= idle_ms)
            remove_lodging(agent, lodging);
    }
    if (agent->cache)
        blobs_sweep(agent->cache);
}

void tenants_free(struct agent *agent)
{
    while (agent->tenants)
        remove_first(&agent->tenants);
    while (agent->lodgings)
        remove_lodging(agent, agent->lodgings);
}

/* Arriving */

static bool is_port_free(const struct agent *agent, uint32_t port)
{
    for (const struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
        if (tenant->order->port == port) /* it may not have bound it yet */
            return false;

    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    bool is_free = fd >= 0 && bind(fd, (struct sockaddr *)&any, sizeof any) == 0;
    if (fd >= 0)
        close(fd);
    return is_free;
}

static void start(struct tenant *tenant)
{
    struct agent *agent = tenant->agent;
    SpawnOrder *order = tenant->order;
    for (uint64_t i = 0, from = random_identity() >> 1;
         order->n_command > 0 && !order->port && i < PORT_COUNT; i++)
        if (is_port_free(agent, FIRST_PORT + (from + i) % PORT_COUNT))
            order->port = FIRST_PORT + (from + i) % PORT_COUNT;

    struct error err;
    const char *folder = tenant->lodging ? tenant->lodging->folder : *order->folder ? order->folder : NULL;
    if (child_spawn(agent->client.loop, agent->settings, order, folder, &tenant->child, &err) != STATUS_OK) {
        turn_away(tenant, err.message);
        return;
    }

    ActorStart started = ACTOR_START__INIT;
    started.pid = tenant->child->ward->pid;
    started.port = order->port;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_START;
    message.start = &started;
    report(tenant, &message);
    tenant->state = TENANT_RUNNING;
    watch_outputs(tenant);
}

static void store_chunk(void *context, const void *message)
{
    struct agent *agent = context;
    const FileChunk *chunk = message;
    if (!agent->fetch_failure.message[0])
        chunk_write(agent->cache, 0, chunk, chunk->name, &agent->fetch_failure);
}

/* If the scheduler went away, the next heartbeat tries again. */
static void end_fetch(void *context, enum status status, const char *why)
{
    struct agent *agent = context;
    struct tenant *tenant = tenant_find(agent, &agent->fetched_for);
    bool has_failed = agent->fetch_failure.message[0] || (status != STATUS_OK && status != STATUS_BROKEN);
    agent->fetch = NULL;
    if (tenant && tenant->state == TENANT_ARRIVING && has_failed)
        turn_away(tenant, agent->fetch_failure.message[0] ? agent->fetch_failure.message : why);
    if (status != STATUS_BROKEN)
        tenants_advance(agent);
}

/* Returns whether the cache has them all. */
static bool fetch_files(struct tenant *tenant)
{
    struct agent *agent = tenant->agent;
    struct strings missing = {0};
    for (size_t i = tenant->lodging->next_file; i < tenant->order->n_files; i++) {
        const char *name = tenant->order->files[i]->sha256;
        if (!blob_touch(agent->cache, name) && !strings_have(&missing, name))
            strings_add(&missing, string_copy(name));
        if (missing.count > 0 && agent->fetch)
            break;
    }

    FetchRequest request = FETCH_REQUEST__INIT;
    request.sha256 = missing.items;
    request.n_sha256 = missing.count;
    if (missing.count > 0 && !agent->fetch) {
        agent->fetched_for = *tenant->order->actor;
        agent->fetch_failure.message[0] = '\0';
        agent->fetch =
            client_tell(&agent->client, "Fetch", &request,
                        &(struct stream_handler){.message = store_chunk, .closed = end_fetch}, agent);
    }
    strings_free(&missing);
    return request.n_sha256 == 0;
}

static void move_in(struct tenant *tenant)
{
    struct agent *agent = tenant->agent;
    struct error err;
    bool is_furnished = !tenant->lodging;
    if (tenant->lodging && !fetch_files(tenant))
        return;

    if (tenant->lodging &&
        lodging_furnish(tenant->lodging, agent->cache, tenant->order, &is_furnished, &err) != STATUS_OK)
        turn_away(tenant, err.message);
    else if (is_furnished)
        start(tenant);
    else
        timer_start(agent->client.loop, &agent->chores, 2, tenants_advance, agent);
}

void tenants_advance(void *context)
{
    const struct agent *agent = context;
    for (struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next) {
        if (tenant->state == TENANT_ARRIVING)
            move_in(tenant);
        else if (tenant->state == TENANT_RUNNING)
            watch_outputs(tenant);
        else if (tenant->state == TENANT_DEPARTING)
            send_harvest(tenant);
    }
}

static struct lodging *lodge(struct agent *agent, uint32_t job)
{
    struct lodging *lodging = agent->lodgings;
    while (lodging && lodging->job != job)
        lodging = lodging->next;
    if (!lodging) {
        lodging = memory_new(1, sizeof *lodging);
        *lodging = (struct lodging){agent->lodgings, job,
                                    .folder = string_format("%s/jobs/%u", agent->settings->work, job)};
        agent->lodgings = lodging;
    }
    lodging->users++;
    return lodging;
}

void tenant_arrive(struct agent *agent, const SpawnOrder *order)
{
    struct tenant **link = &agent->tenants;
    while (*link)
        link = &(*link)->next;

    struct tenant *tenant = *link = memory_new(1, sizeof *tenant);
    *tenant = (struct tenant){
        .agent = agent, .order = message_copy(order), .spouts = {{.tenant = tenant}, {.tenant = tenant}}};
    tenant->lodging = agent->settings->work ? lodge(agent, order->actor->job) : NULL;
    move_in(tenant);
}
