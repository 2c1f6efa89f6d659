#include "worker/node/tenant.h"

#include "base/clock.h"
#include "rpc/proto/message.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FIRST_PORT = 20000, PORT_COUNT = 12768 }; /* up to where Linux begins to pick ports itself */

static uint64_t report(struct tenant *tenant, NodeReport *message)
{
    struct text packed = {0};
    message->actor = tenant->order->actor;
    message_pack(message, &packed);
    uint64_t number = tenant->agent->line ? reliable_stream_send(tenant->agent->line, &packed) : UINT64_MAX;
    text_free(&packed);
    return number;
}

struct tenant *tenant_find(const struct agent *agent, const ActorId *id)
{
    struct tenant *tenant = agent->tenants;
    while (tenant && (tenant->order->actor->job != id->job || tenant->order->actor->worker != id->worker))
        tenant = tenant->next;
    return tenant;
}

static void pass_notes(struct tenant *tenant)
{
    struct text notes = {0};
    if (tenant->dir)
        working_dir_take_notes(tenant->dir, &notes);
    if (notes.length > 0)
        output_pipe_say(&tenant->outputs[tenant->order->n_command > 0], &notes);
    text_free(&notes);
}

/* Leaving */

static void drain_outputs(struct tenant *tenant)
{
    for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++)
        output_pipe_drain(&tenant->outputs[i]);
}

/* Takes `end`. The scheduler hears of it at once, however long its files may take. */
static void report_end(struct tenant *tenant, ActorEnd *end)
{
    drain_outputs(tenant);
    if (end->has_finished && tenant->dir)
        work_folder_mark_finished(tenant->agent->dir_settings.work, tenant->order->actor, true);
    end->owes_files =
        tenant->child && tenant->dir && (tenant->order->n_command > 0 || tenant->dir->was_written);

    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_END;
    message.end = end;
    report(tenant, &message);
    tenant->has_ended = true;
    message_free(end);
}

static void leave_dir(struct tenant *tenant)
{
    struct working_dir *dir = tenant->dir;
    tenant->dir = NULL;
    dir->idle_since = clock_milliseconds();
    if (--dir->users == 0 && !tenant->order->may_restart)
        working_dir_remove(dir);
}

/* The last to leave a working directory stays until that has been returned. */
static void move_out(struct tenant *tenant)
{
    struct working_dir *dir = tenant->dir;
    if (dir && dir->users == 1 && !tenant->is_closing_dir && dir->phase != DIR_CLOSED) {
        tenant->is_closing_dir = true;
        working_dir_close(dir);
    }
    if (dir && tenant->is_closing_dir && dir->phase != DIR_CLOSED)
        return;

    pass_notes(tenant);
    drain_outputs(tenant);
    ActorExit exit = ACTOR_EXIT__INIT;
    exit.unreturned = dir && tenant->is_closing_dir ? dir->failure.message : exit.unreturned;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_EXIT;
    message.exit = &exit;
    tenant->exit_number = report(tenant, &message);
    tenant->state = TENANT_GONE;
    if (dir)
        leave_dir(tenant);
}

static void depart(struct tenant *tenant)
{
    drain_outputs(tenant);
    for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++)
        output_pipe_close(&tenant->outputs[i]);
    child_destroy(tenant->child);
    tenant->child = NULL;
    tenant->state = TENANT_DEPARTING;
    move_out(tenant);
}

/* With no `why`, it was told to stop before it started. */
static void turn_away(struct tenant *tenant, const char *why)
{
    enum { NOT_RUN = 127 }; /* as a shell has it */
    ActorEnd *end = message_create(&actor_end__descriptor);
    if (why) {
        end->fault = string_format("did not start on node %s: %s", tenant->agent->settings->name, why);
        end->exit_code = NOT_RUN;
    }
    report_end(tenant, end);
    depart(tenant);
}

void tenants_bury(struct agent *agent)
{
    for (struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next)
        if (tenant->child && tenant->child->supervised->has_ended && !tenant->has_ended)
            report_end(tenant, child_judge(tenant->child, 0));

    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        struct tenant *dead = NULL;
        bool any_other_runs = false;
        for (struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next) {
            dead = tenant->child && tenant->child->supervisor == pid ? tenant : dead;
            any_other_runs |= tenant->child && tenant->child->supervisor != pid;
        }
        if (!any_other_runs) /* whoever is left had a keeper that was killed */
            process_kill_descendants();
        if (dead && !dead->has_ended)
            report_end(dead, child_judge(dead->child, wait_status));
        if (dead)
            depart(dead);
    }
}

void tenant_stop(struct tenant *tenant, int signal, int64_t grace_ms)
{
    if (tenant->state == TENANT_RUNNING)
        child_stop(tenant->child, signal, grace_ms);
    else if (tenant->state == TENANT_ARRIVING)
        turn_away(tenant, NULL);
}

static void remove_first(struct tenant **link)
{
    struct tenant *tenant = *link;
    *link = tenant->next;
    for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++)
        output_pipe_close(&tenant->outputs[i]);
    child_destroy(tenant->child);
    message_free(tenant->order);
    free(tenant);
}

void tenants_forget(struct agent *agent, uint64_t acknowledged)
{
    for (struct tenant **link = &agent->tenants; *link;) {
        if ((*link)->state != TENANT_GONE || (*link)->exit_number > acknowledged) {
            link = &(*link)->next;
            continue;
        }
        if (agent->dir_settings.work)
            work_folder_mark_finished(agent->dir_settings.work, (*link)->order->actor, false);
        remove_first(link);
    }
}

static void destroy_first_dir(struct working_dir **link)
{
    struct working_dir *dir = *link;
    *link = dir->next;
    working_dir_destroy(dir);
}

void tenants_sweep(struct agent *agent, int64_t idle_ms)
{
    for (struct working_dir *dir = agent->dirs; dir; dir = dir->next)
        if (dir->users == 0 && dir->phase == DIR_CLOSED && clock_milliseconds() - dir->idle_since >= idle_ms)
            working_dir_remove(dir);
}

void tenants_free(struct agent *agent)
{
    while (agent->tenants)
        remove_first(&agent->tenants);
    while (agent->dirs)
        destroy_first_dir(&agent->dirs);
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
    if (child_spawn(agent->loop, agent->settings, order, tenant->dir, &tenant->child, &err) != STATUS_OK) {
        turn_away(tenant, err.message);
        return;
    }

    ActorStart started = ACTOR_START__INIT;
    started.pid = tenant->child->supervised->pid;
    started.port = order->port;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_START;
    message.start = &started;
    report(tenant, &message);
    tenant->state = TENANT_RUNNING;
    for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++) {
        tenant->outputs[i].fd = tenant->child->outputs[i];
        output_pipe_resume(&tenant->outputs[i]);
    }
}

/* Leaves it without one for as long as an earlier attempt has the job's. */
static enum status enter_dir(struct tenant *tenant, struct error *err)
{
    struct agent *agent = tenant->agent;
    const SpawnOrder *order = tenant->order;
    struct working_dir **link = &agent->dirs;
    while (*link && (*link)->job != order->actor->job)
        link = &(*link)->next;
    if (!*link)
        working_dir_create(&agent->dir_settings, order->actor->job, link, err);
    if (!*link)
        return STATUS_FAILED;

    struct working_dir *dir = *link;
    enum dir_phase phase = dir->phase;
    if (phase == DIR_CLOSED && dir->users == 0)
        working_dir_open(dir, order->attempt, order->rank);
    else if ((phase != DIR_OPENING && phase != DIR_OPEN) || dir->attempt != order->attempt)
        return STATUS_OK;
    dir->users++;
    tenant->dir = dir;
    return STATUS_OK;
}

static void move_in(struct tenant *tenant)
{
    struct error err;
    bool needs_dir = tenant->agent->dir_settings.work != NULL;
    if (needs_dir && !tenant->dir && enter_dir(tenant, &err) != STATUS_OK)
        turn_away(tenant, err.message);
    else if (!needs_dir || (tenant->dir && tenant->dir->phase == DIR_OPEN))
        start(tenant);
    else if (tenant->dir && tenant->dir->phase == DIR_CLOSED)
        turn_away(tenant, tenant->dir->failure.message);
}

/* Tenants are in the order of their coming, so a directory is left before its next user asks for it. */
void tenants_advance(struct agent *agent)
{
    for (struct working_dir **link = &agent->dirs; *link;) {
        if ((*link)->phase == DIR_REMOVED)
            destroy_first_dir(link);
        else
            link = &(*link)->next;
    }

    for (struct tenant *tenant = agent->tenants; tenant; tenant = tenant->next) {
        pass_notes(tenant);
        for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++)
            output_pipe_resume(&tenant->outputs[i]);
        if (tenant->state == TENANT_ARRIVING)
            move_in(tenant);
        else if (tenant->state == TENANT_DEPARTING)
            move_out(tenant);
    }
}

void tenant_arrive(struct agent *agent, const SpawnOrder *order)
{
    struct tenant **link = &agent->tenants;
    while (*link)
        link = &(*link)->next;

    struct tenant *tenant = *link = memory_new(1, sizeof *tenant);
    *tenant = (struct tenant){.agent = agent, .order = message_copy(order)};
    for (size_t i = 0; i < COUNT_OF(tenant->outputs); i++)
        tenant->outputs[i] =
            (struct output_pipe){agent->loop, &agent->line, tenant->order->actor, i > 0, .fd = -1};
    move_in(tenant);
}
