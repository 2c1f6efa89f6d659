#include "worker/node/worker_handle.h"

#include "base/clock.h"
#include "rpc/client/outbox.h"
#include "rpc/proto/message.h"
#include "worker/node/isolation.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FIRST_PORT = 20000, PORT_COUNT = 12768 }; /* up to where Linux begins to pick ports itself */

static uint64_t report(struct worker_handle *worker, NodeReport *message)
{
    struct text packed = {0};
    message->actor = worker->order->actor;
    message_pack(message, &packed);
    uint64_t number =
        worker->agent->scheduler ? reliable_stream_send(worker->agent->scheduler, &packed) : UINT64_MAX;
    text_free(&packed);
    return number;
}

struct worker_handle *worker_handle_find(const struct agent *agent, const ActorId *id)
{
    struct worker_handle *worker = agent->workers;
    while (worker && (worker->order->actor->job != id->job || worker->order->actor->worker != id->worker))
        worker = worker->next;
    return worker;
}

static void forward_notes(struct worker_handle *worker)
{
    struct text notes = {0};
    if (worker->dir)
        working_dir_take_notes(worker->dir, &notes);
    if (notes.length > 0)
        output_pipe_add_message(&worker->outputs[order_has_stderr(worker->order)], &notes);
    text_free(&notes);
}

static void report_start(struct worker_handle *worker, char *pins)
{
    ActorStart started = ACTOR_START__INIT;
    started.pid = worker->child->supervised->pid;
    started.port = worker->order->port;
    started.pins = pins;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_START;
    message.start = &started;
    report(worker, &message);
}

static void follow_installation(void *context)
{
    struct worker_handle *worker = context;
    char *pins = installation_read(&worker->child->installation);
    if (pins)
        report_start(worker, pins);
}

/* Exiting */

static void drain_outputs(struct worker_handle *worker)
{
    for (size_t i = 0; i < COUNT_OF(worker->outputs); i++)
        output_pipe_drain(&worker->outputs[i]);
}

static bool owes_checkpoint(const struct worker_handle *worker)
{
    return worker->dir && worker->dir->phase == DIR_OPEN &&
           outbox_has_parts(worker->dir->scratch, worker->order->actor->worker);
}

/* Takes `end`. The scheduler hears of it at once, however long its files may take. */
static void report_end(struct worker_handle *worker, ActorEnd *end)
{
    drain_outputs(worker);
    if (end->has_finished && worker->dir)
        work_folder_mark_finished(worker->agent->dir_settings.work, worker->order->actor, true);
    end->owes_files =
        worker->child && worker->dir && (worker->order->n_command > 0 || worker->dir->was_written);
    end->owes_checkpoint = owes_checkpoint(worker);
    end->time = end->time ? end->time : clock_unix_microseconds();

    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_END;
    message.end = end;
    report(worker, &message);
    worker->has_ended = true;
    message_free(end);
}

static void release_dir(struct worker_handle *worker)
{
    struct working_dir *dir = worker->dir;
    worker->dir = NULL;
    dir->idle_since = clock_milliseconds();
    if (--dir->users == 0 && !worker->order->may_restart)
        working_dir_remove(dir);
}

/* The last worker to leave a working directory reports its exit only after the write-back. */
static void try_exit(struct worker_handle *worker)
{
    struct working_dir *dir = worker->dir;
    if (owes_checkpoint(worker))
        return;
    if (dir && dir->users == 1 && !worker->is_closing_dir && dir->phase != DIR_CLOSED) {
        worker->is_closing_dir = true;
        working_dir_close(dir);
    }
    if (dir && worker->is_closing_dir && dir->phase != DIR_CLOSED)
        return;

    forward_notes(worker);
    drain_outputs(worker);
    ActorExit exit = ACTOR_EXIT__INIT;
    exit.unreturned = dir && worker->is_closing_dir ? dir->failure.message : exit.unreturned;
    NodeReport message = NODE_REPORT__INIT;
    message.kind_case = NODE_REPORT__KIND_EXIT;
    message.exit = &exit;
    worker->exit_report = report(worker, &message);
    worker->state = WORKER_EXITED;
    if (dir)
        release_dir(worker);
}

static void begin_exit(struct worker_handle *worker)
{
    for (size_t i = 0; i < COUNT_OF(worker->outputs); i++)
        output_pipe_finish(&worker->outputs[i]);
    child_destroy(worker->child);
    worker->child = NULL;
    worker->state = WORKER_EXITING;
    try_exit(worker);
}

/* Ends a worker that never started. With no `why`, it was told to stop. */
static void end_unstarted(struct worker_handle *worker, const char *why)
{
    enum { NOT_RUN = 127 }; /* a shell's code for a command that was not found */
    ActorEnd *end = message_create(&actor_end__descriptor);
    if (why) {
        end->fault = string_format("did not start on node %s: %s", worker->agent->settings->name, why);
        end->exit_code = NOT_RUN;
        end->has_not_started = true;
    }
    report_end(worker, end);
    begin_exit(worker);
}

static void report_end_of_child(struct worker_handle *worker, int wait_status)
{
    follow_installation(worker);
    ActorEnd *end = child_describe_end(worker->child, wait_status);
    if (*end->fault && worker->child->installation.is_pending)
        installation_explain(&worker->child->installation, worker->agent->settings->name, end);
    report_end(worker, end);
}

void worker_handles_reap(struct agent *agent)
{
    for (struct worker_handle *worker = agent->workers; worker; worker = worker->next)
        if (worker->child && worker->child->supervised->has_ended && !worker->has_ended)
            report_end_of_child(worker, 0);

    int wait_status;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG)) > 0;) {
        struct worker_handle *dead = NULL;
        bool any_other_runs = false;
        for (struct worker_handle *worker = agent->workers; worker; worker = worker->next) {
            dead = worker->child && worker->child->supervisor == pid ? worker : dead;
            any_other_runs |= worker->child && worker->child->supervisor != pid;
        }
        if (!any_other_runs) /* any process that is left lost its supervisor to a kill */
            process_kill_descendants();
        if (dead && !dead->has_ended)
            report_end_of_child(dead, wait_status);
        if (dead)
            begin_exit(dead);
    }
}

void worker_handle_stop(struct worker_handle *worker, int signal, int64_t grace_ms)
{
    if (worker->state == WORKER_RUNNING) {
        follow_installation(worker);
        child_stop(worker->child, signal, grace_ms);
    } else if (worker->state == WORKER_STARTING) {
        end_unstarted(worker, NULL);
    }
}

static void remove_first(struct worker_handle **link)
{
    struct worker_handle *worker = *link;
    *link = worker->next;
    for (size_t i = 0; i < COUNT_OF(worker->outputs); i++)
        output_pipe_close(&worker->outputs[i]);
    child_destroy(worker->child);
    message_free(worker->order);
    free(worker);
}

void worker_handles_forget(struct agent *agent, uint64_t acknowledged)
{
    for (struct worker_handle **link = &agent->workers; *link;) {
        if ((*link)->state != WORKER_EXITED || (*link)->exit_report > acknowledged) {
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

void worker_handles_remove_idle_dirs(struct agent *agent, int64_t idle_ms)
{
    for (struct working_dir *dir = agent->dirs; dir; dir = dir->next)
        if (dir->users == 0 && dir->phase == DIR_CLOSED && clock_milliseconds() - dir->idle_since >= idle_ms)
            working_dir_remove(dir);
}

void worker_handles_free(struct agent *agent)
{
    while (agent->workers)
        remove_first(&agent->workers);
    while (agent->dirs)
        destroy_first_dir(&agent->dirs);
}

/* Starting */

static bool is_port_free(const struct agent *agent, uint32_t port)
{
    for (const struct worker_handle *worker = agent->workers; worker; worker = worker->next)
        if (worker->order->port == port) /* it may not have bound it yet */
            return false;

    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    bool is_free = fd >= 0 && bind(fd, (struct sockaddr *)&any, sizeof any) == 0;
    if (fd >= 0)
        close(fd);
    return is_free;
}

static void start(struct worker_handle *worker)
{
    struct agent *agent = worker->agent;
    SpawnOrder *order = worker->order;
    for (uint64_t i = 0, from = random_identity() >> 1;
         order->n_command > 0 && !order->port && i < PORT_COUNT; i++)
        if (is_port_free(agent, FIRST_PORT + (from + i) % PORT_COUNT))
            order->port = FIRST_PORT + (from + i) % PORT_COUNT;

    struct error err;
    if (child_spawn(agent->loop, agent->settings, order, worker->dir, &worker->child, &err) != STATUS_OK) {
        end_unstarted(worker, err.message);
        return;
    }

    if (order->memory > 0)
        memory_monitor_add(&agent->memory_monitor, &worker->child->memory, worker->child->supervisor,
                           order->memory);

    struct installation *installation = &worker->child->installation;
    if (installation->is_pending) /* if it cannot be watched, each heartbeat reads it */
        watch_start(agent->loop, installation->fd, follow_installation, worker, &installation->watch, &err);
    else
        report_start(worker, "");
    worker->state = WORKER_RUNNING;
    for (size_t i = 0; i < COUNT_OF(worker->outputs); i++) {
        worker->outputs[i].fd = worker->child->outputs[i];
        output_pipe_resume(&worker->outputs[i]);
    }
}

/* NULL after a failure. */
static struct working_dir *create_dir(struct agent *agent, const SpawnOrder *order, struct error *err)
{
    struct account account;
    struct working_dir *dir = NULL;
    if (isolation_choose_account(agent->settings, agent->dir_settings.work, order->owner, &account, err) ==
        STATUS_OK)
        working_dir_create(&agent->dir_settings, order->actor->job, account, &dir, err);
    else
        account_free(&account);
    return dir;
}

/* Leaves worker->dir NULL for as long as an earlier attempt is using the job's directory. */
static enum status acquire_dir(struct worker_handle *worker, struct error *err)
{
    struct agent *agent = worker->agent;
    const SpawnOrder *order = worker->order;
    struct working_dir **link = &agent->dirs;
    while (*link && (*link)->job != order->actor->job)
        link = &(*link)->next;
    if (!*link && !(*link = create_dir(agent, order, err)))
        return STATUS_FAILED;

    struct working_dir *dir = *link;
    enum dir_phase phase = dir->phase;
    if (phase == DIR_CLOSED && dir->users == 0)
        working_dir_open(dir, order->attempt, order->rank);
    else if ((phase != DIR_OPENING && phase != DIR_OPEN) || dir->attempt != order->attempt)
        return STATUS_OK;
    dir->users++;
    worker->dir = dir;
    return STATUS_OK;
}

static void try_start(struct worker_handle *worker)
{
    struct error err;
    bool needs_dir = worker->agent->dir_settings.work != NULL;
    if (needs_dir && !worker->dir && acquire_dir(worker, &err) != STATUS_OK)
        end_unstarted(worker, err.message);
    else if (!needs_dir || (worker->dir && worker->dir->phase == DIR_OPEN))
        start(worker);
    else if (worker->dir && worker->dir->phase == DIR_CLOSED)
        end_unstarted(worker, worker->dir->failure.message);
}

/* Workers are in the order of their spawning, so one releases a directory before the next asks for it. */
void worker_handles_advance(struct agent *agent)
{
    for (struct working_dir **link = &agent->dirs; *link;) {
        if ((*link)->phase == DIR_REMOVED)
            destroy_first_dir(link);
        else
            link = &(*link)->next;
    }

    for (struct worker_handle *worker = agent->workers; worker; worker = worker->next) {
        forward_notes(worker);
        for (size_t i = 0; i < COUNT_OF(worker->outputs); i++)
            output_pipe_resume(&worker->outputs[i]);
        if (worker->state == WORKER_STARTING)
            try_start(worker);
        else if (worker->state == WORKER_RUNNING)
            follow_installation(worker);
        else if (worker->state == WORKER_EXITING)
            try_exit(worker);
    }
}

void worker_handle_spawn(struct agent *agent, const SpawnOrder *order)
{
    struct worker_handle **link = &agent->workers;
    while (*link)
        link = &(*link)->next;

    struct worker_handle *worker = *link = memory_new(1, sizeof *worker);
    *worker = (struct worker_handle){.agent = agent, .order = message_copy(order)};
    for (size_t i = 0; i < COUNT_OF(worker->outputs); i++)
        worker->outputs[i] = (struct output_pipe){agent->loop,
                                                  &agent->scheduler,
                                                  worker->order->actor,
                                                  i > 0,
                                                  {worker->order->secret_env, worker->order->n_secret_env},
                                                  .fd = -1};
    try_start(worker);
}
