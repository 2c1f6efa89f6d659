#include "worker/node/child.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* A worker sees its job's GPUs and no others. A command of `troupe run` that asks for none keeps what we
 * have. */
static void export_gpus(const struct agent_settings *node, const SpawnOrder *order, struct strings *env)
{
    if (order->n_command > 0 && !order->gpus && !node->work)
        return;

    struct text visible = {0};
    text_printf(&visible, "CUDA_VISIBLE_DEVICES=");
    for (size_t i = 0, count = 0; i < node->gpus.count; i++)
        if (order->gpus >> i & 1)
            text_printf(&visible, "%s%s", count++ ? "," : "", node->gpus.items[i].entry);
    strings_add(env, visible.data);
    if (node->gpus.are_shared) /* NCCL refuses two ranks on one GPU, unless it takes them for two hosts */
        strings_add(env, string_format("NCCL_HOSTID=troupe-%u-%u", order->actor->job, order->actor->worker));
}

static void describe_command(const SpawnOrder *order, struct strings *words, struct strings *env)
{
    for (size_t i = 0; i < order->n_command; i++)
        strings_add(words, string_copy(order->command[i]));
    strings_add(env, string_format("MASTER_PORT=%u", order->port));
    strings_add(env, string_copy("PYTHONUNBUFFERED=1"));
    if (!getenv("OMP_NUM_THREADS"))
        strings_add(env, string_format("OMP_NUM_THREADS=%lld", (long long)order->cpus));
}

/* Under `troupe run` the caller's comes first, and on a cluster the node's. */
static const char *choose_python(const struct agent_settings *node, const PythonSpec *python)
{
    const char *own = getenv("TROUPE_PYTHON");
    bool is_here = access(python->interpreter, X_OK) == 0;
    return own && *own && !(is_here && !node->work) ? own : is_here ? python->interpreter : "python3";
}

static void describe_actor(const struct agent_settings *node, const SpawnOrder *order, struct strings *words,
                           struct strings *env)
{
    strings_add(words, order->python ? string_copy(choose_python(node, order->python)) : path_of_program());
    strings_add(words, string_copy(order->python ? "-Pmtroupe._executor" : "_actor"));
    strings_add(words, string_format("%u", order->actor->job));
    strings_add(words, string_format("%u", order->actor->worker));
    strings_add(words, string_format("%lld", (long long)order->heartbeat_ms));
    strings_add(env, contact_export(&node->contact));
}

static enum status launch(const struct agent_settings *node, struct child *child, struct launch how,
                          struct error *err)
{
    const SpawnOrder *order = child->order;
    struct strings words = {0}, env = {0};
    if (how.is_foreign)
        describe_command(order, &words, &env);
    else
        describe_actor(node, order, &words, &env);
    for (size_t i = 0; i < order->n_env; i++)
        strings_add(&env, string_copy(order->env[i]));
    export_gpus(node, order, &env);
    strings_add(&words, NULL);
    strings_add(&env, NULL);

    how.arguments = (const char *const *)words.items;
    how.environment = (const char *const *)env.items;
    enum status status = process_launch(&how, &child->keeper, err);
    strings_free(&words);
    strings_free(&env);
    return status;
}

static enum status open_pipe(int *ours, int *theirs, struct error *err)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "make a pipe");
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    *ours = ends[0];
    *theirs = ends[1];
    return STATUS_OK;
}

enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        const char *folder, struct child **out, struct error *err)
{
    struct ward *ward = mmap(NULL, sizeof *ward, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (ward == MAP_FAILED)
        return error_set_errno(err, STATUS_FAILED, "make a shared page");

    struct child *child = memory_new(1, sizeof *child);
    *child = (struct child){loop, order, .ward = ward, .outputs = {-1, -1}};
    bool is_command = order->n_command > 0;
    int theirs[2] = {-1, -1}; /* its stdout, then a command's stderr or an actor's page */
    enum status status = open_pipe(&child->outputs[0], &theirs[0], err);
    if (status == STATUS_OK)
        status = is_command ? open_pipe(&child->outputs[1], &theirs[1], err)
                            : whereabouts_create(&theirs[1], &child->whereabouts, err);
    if (status == STATUS_OK) {
        status = launch(node, child,
                        (struct launch){.folder = folder,
                                        .output = theirs[0],
                                        .errors = theirs[is_command],
                                        .extra = is_command ? 0 : theirs[1],
                                        .orphan_signal = SIGKILL,
                                        .is_foreign = is_command,
                                        .ward = ward},
                        err);
        close(theirs[1]);
    }
    if (theirs[0] >= 0)
        close(theirs[0]);

    if (status == STATUS_OK)
        *out = child;
    else
        child_destroy(child);
    return status;
}

static void kill_all(void *context)
{
    struct child *child = context;
    child->killed = true;
    kill(child->keeper, SIGHUP);
    kill(child->keeper, SIGCONT);
}

void child_stop(struct child *child, int64_t grace_ms)
{
    if (!child->told_to_stop || clock_milliseconds() + grace_ms < child->grace.due)
        timer_start(child->loop, &child->grace, grace_ms, kill_all, child);
    if (!child->told_to_stop && grace_ms > 0)
        kill(child->keeper, SIGTERM);
    child->told_to_stop = true;
}

int child_judge(const struct child *child, int wait_status, struct text *fault)
{
    wait_status = child->ward->has_ended ? child->ward->wait_status : wait_status;
    int caught = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    bool was_expected = wait_status == 0 && (child->told_to_stop || child->order->n_command > 0);
    if (!was_expected && !(child->killed && child->order->n_command > 0))
        text_printf(fault, "(pid %d) %s", child->ward->pid, phrase_wait_status(wait_status).string);

    /* Whatever the process was doing when such a signal came is no clue. */
    bool came_from_outside = caught == SIGKILL || caught == SIGTERM || caught == SIGINT || caught == SIGHUP;
    if (fault->length > 0 && child->whereabouts && !came_from_outside)
        whereabouts_describe(child->whereabouts, fault);
    if (caught == SIGSEGV && child->order->gpus && child->whereabouts &&
        strncmp(child->whereabouts->who, "model", 5) == 0)
        text_printf(fault, "; a model that touches its matrices' data from host code needs device: cpu");
    return caught ? 128 + caught : WEXITSTATUS(wait_status);
}

void child_destroy(struct child *child)
{
    if (!child)
        return;

    timer_stop(child->loop, &child->grace);
    for (size_t i = 0; i < COUNT_OF(child->outputs); i++)
        if (child->outputs[i] >= 0)
            close(child->outputs[i]);
    whereabouts_release(child->whereabouts);
    pages_unmap(child->ward, sizeof *child->ward);
    free(child);
}
