#include "worker/node/child.h"

#include "base/clock.h"
#include "base/file.h"
#include "rpc/client/attach.h"
#include "rpc/proto/message.h"
#include "worker/node/environment.h"
#include "worker/node/isolation.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ORPHAN_GRACE_MS = 2000 };

static void describe_program(const SpawnOrder *order, struct strings *words)
{
    for (size_t i = 0; i < order->n_command; i++)
        strings_add(words, string_copy(order->command[i]));
    if (order->n_command > 0)
        return;

    for (size_t i = 0; i < order->n_actor_command; i++)
        strings_add(words, string_copy(order->actor_command[i]));
    if (order->n_actor_command == 0) {
        strings_add(words, path_of_program());
        strings_add(words, string_copy("_actor"));
    }
    strings_add(words, string_format("%u", order->actor->job));
    strings_add(words, string_format("%u", order->actor->worker));
    strings_add(words, string_format("%lld", (long long)order->heartbeat_ms));
}

static enum status launch(const struct agent_settings *node, struct child *child, struct launch how,
                          struct error *err)
{
    const SpawnOrder *order = child->order;
    struct strings words = {0}, env = {0};
    how.folder = child->dir ? child->dir->path : *order->folder ? order->folder : NULL;
    how.account = working_dir_account(child->dir);
    if (how.account)
        isolation_describe(how.account, &env);
    enum status status =
        environment_describe(node, order, how.folder, child->dir ? child->dir->scratch : NULL, &env, err);
    if (order->requirements)
        installation_describe(order, how.account ? how.account->home : NULL, &words, &env);
    describe_program(order, &words);
    strings_add(&words, NULL);
    strings_add(&env, NULL);

    how.arguments = (const char *const *)words.items;
    how.environment = (const char *const *)env.items;
    if (status == STATUS_OK && (status = process_launch(&how, &child->supervisor, err)) != STATUS_OK)
        isolation_advise(how.account, err);
    if (status == STATUS_OK && child->dir)
        open_files_add_supervisor(&child->dir->open_files, child->supervisor);
    strings_free(&words);
    strings_free(&env);
    return status;
}

/* A program can open /dev/stderr only if the pipe is its user's. */
static enum status open_pipe(const struct child *child, int *read_end, int *theirs, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "make a pipe");
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *read_end = ends[0];
    *theirs = ends[1];

    const struct account *account = working_dir_account(child->dir);
    return account && fchown(*theirs, account->uid, account->gid) != 0
               ? error_set_errno(err, STATUS_FAILED, "give a pipe to the user id %u", account->uid)
               : STATUS_OK;
}

enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        struct working_dir *dir, struct child **out, struct error *err)
{
    struct supervised *supervised =
        mmap(NULL, sizeof *supervised, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (supervised == MAP_FAILED)
        return error_set_errno(err, STATUS_FAILED, "make a shared page");
    supervised->stop_timeout_ms = order->stop_timeout_ms;
    supervised->is_in_batch_job = getenv("SLURM_JOB_ID") != NULL;

    struct child *child = memory_new(1, sizeof *child);
    *child = (struct child){loop,
                            order,
                            dir,
                            .supervised = supervised,
                            .outputs = {-1, -1},
                            .installation = {.fd = -1, .is_pending = order->requirements != NULL}};
    bool is_command = order->n_command > 0;
    int theirs[3] = {-1, -1, -1}; /* stdout, stderr, and an actor's crash context or an installer's report */
    enum status status = open_pipe(child, &child->outputs[0], &theirs[0], err);
    if (status == STATUS_OK && order_has_stderr(order))
        status = open_pipe(child, &child->outputs[1], &theirs[1], err);
    if (status == STATUS_OK && !is_command)
        status = crash_context_create(&theirs[2], &child->crash_context, err);
    if (status == STATUS_OK && order->requirements)
        status = open_pipe(child, &child->installation.fd, &theirs[2], err);
    if (status == STATUS_OK)
        status = launch(node, child,
                        (struct launch){.output = theirs[0],
                                        .errors = theirs[order_has_stderr(order)],
                                        .extra = theirs[2] < 0 ? 0 : theirs[2],
                                        .orphan_signal = SIGKILL,
                                        .is_external = is_command,
                                        .shares_input = is_command && node->is_private && order->rank == 0,
                                        .supervised = supervised},
                        err);
    for (size_t i = 0; i < COUNT_OF(theirs); i++)
        if (theirs[i] >= 0)
            close(theirs[i]);

    if (status == STATUS_OK) {
        *out = child;
        return status;
    }
    for (size_t i = 0; i < COUNT_OF(child->outputs); i++)
        if (child->outputs[i] >= 0)
            close(child->outputs[i]);
    child_destroy(child);
    return status;
}

static void kill_all(void *context)
{
    struct child *child = context;
    if (child->dir && !child->killed)
        open_files_note_signal(&child->dir->open_files);
    child->killed = true;
    kill(child->supervisor, PROCESS_KILL_ALL);
    kill(child->supervisor, SIGCONT);
}

void child_signal(const struct child *child, int signal)
{
    if (child->order->n_command == 0 || child->installation.is_pending)
        return;
    if (child->dir)
        open_files_note_signal(&child->dir->open_files);
    kill(child->supervisor, signal);
}

void child_stop(struct child *child, int signal, int64_t grace_ms)
{
    bool may_be_passed = signal == SIGINT || signal == SIGHUP || signal == SIGQUIT || signal == SIGUSR1;
    grace_ms = child->installation.is_pending ? 0 : grace_ms;
    if (!child->told_to_stop || clock_milliseconds() + grace_ms < child->grace.due)
        timer_start(child->loop, &child->grace, grace_ms, kill_all, child);
    if (child->crash_context)
        child->crash_context->is_told_to_stop = true;
    child->supervised->is_told_to_stop = true;
    child->told_to_stop = true;
    if (child->was_signalled || grace_ms == 0 || signal == CHILD_NO_SIGNAL)
        return;

    child->was_signalled = true;
    if (child->order->n_command > 0)
        child_signal(child, may_be_passed ? signal : SIGTERM);
    else
        kill(child->supervisor, SIGTERM);
}

static void stop_orphans(void *context)
{
    struct child *child = context;
    child_stop(child, SIGTERM, child->order->stop_timeout_ms);
}

static void describe_failure(const struct child *child, int wait_status, struct text *fault)
{
    int caught = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    if (child->memory.excess) {
        text_printf(fault, "(pid %d) was killed for using %s, over its resources.memory of %s",
                    child->supervised->pid, format_bytes((size_t)child->memory.excess).string,
                    format_bytes((size_t)child->memory.limit).string);
        return;
    }

    text_printf(fault, "(pid %d) %s", child->supervised->pid, format_wait_status(wait_status).string);

    /* After such a signal, the hook that was running says nothing about the cause. */
    bool came_from_outside = caught == SIGKILL || caught == SIGTERM || caught == SIGINT || caught == SIGHUP;
    if (child->crash_context && !came_from_outside)
        crash_context_describe(child->crash_context, fault);
    if (caught == SIGSEGV && child->order->gpus && child->crash_context &&
        strncmp(child->crash_context->who, "model", 5) == 0)
        text_printf(fault, "; a model that touches its matrices' data from host code needs device: cpu");
    if (caught == SIGBUS && !order_has_stderr(child->order))
        text_printf(fault, "; that happens when a data file is cut short or saved again while it is in use");
}

ActorEnd *child_describe_end(struct child *child, int wait_status)
{
    wait_status = child->supervised->has_ended ? child->supervised->wait_status : wait_status;
    bool is_command = child->order->n_command > 0, has_run = is_command && !child->installation.is_pending;
    bool was_expected = wait_status == 0 ? child->told_to_stop || has_run : child->killed && is_command;
    ActorEnd *end = message_create(&actor_end__descriptor);
    end->exit_code = WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
    end->time = child->supervised->end_time;
    end->has_finished = has_run && wait_status == 0 && !child->told_to_stop;
    if (!was_expected) {
        struct text fault = {0};
        describe_failure(child, wait_status, &fault);
        end->fault = fault.data;
    }

    /* A program that obeys the scheduler leaves in good order, whatever its status seems to say. */
    bool has_obeyed = child->told_to_stop && !child->was_signalled && WIFEXITED(wait_status) &&
                      (end->exit_code == ATTACH_EXIT_STOPPED || end->exit_code == ATTACH_EXIT_REJOIN);
    if (child->dir)
        open_files_note_end(&child->dir->open_files, child->supervised->pid, has_obeyed ? 0 : end->exit_code,
                            child->killed || (child->was_signalled && is_command));
    timer_start(child->loop, &child->orphan_grace, ORPHAN_GRACE_MS, stop_orphans, child);
    return end;
}

void child_destroy(struct child *child)
{
    if (!child)
        return;

    timer_stop(child->loop, &child->grace);
    timer_stop(child->loop, &child->orphan_grace);
    installation_close(&child->installation);
    memory_watch_remove(&child->memory);
    crash_context_release(child->crash_context);
    pages_unmap(child->supervised, sizeof *child->supervised);
    free(child);
}
