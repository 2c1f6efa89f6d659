#include "worker/node/child.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* An actor sees its own GPUs and no others. */
static void export_gpus(const struct gpus *gpus, uint64_t own, struct text *out)
{
    text_printf(out, "CUDA_VISIBLE_DEVICES=");
    for (size_t i = 0, count = 0; i < gpus->count; i++)
        if (own >> i & 1)
            text_printf(out, "%s%s", count++ ? "," : "", gpus->items[i].entry);
}

static enum status launch_actor(const struct agent_settings *node, const SpawnOrder *order, int output,
                                pid_t *out, struct error *err)
{
    char job[16], worker[16], heartbeat[24];
    snprintf(job, sizeof job, "%u", order->actor->job);
    snprintf(worker, sizeof worker, "%u", order->actor->worker);
    snprintf(heartbeat, sizeof heartbeat, "%" PRId64, order->heartbeat_ms);

    char *program = path_of_program(), *variable = contact_export(&node->contact);
    struct text visible = {0};
    export_gpus(&node->gpus, order->gpus, &visible);
    char host[64]; /* NCCL refuses two ranks on one GPU, unless it takes them for two hosts */
    snprintf(host, sizeof host, "NCCL_HOSTID=troupe-%s-%s", job, worker);

    struct launch launch = {
        .arguments =
            (const char *const[]){program, "_actor", order->class_name, job, worker, heartbeat, NULL},
        .environment =
            (const char *const[]){variable, visible.data, node->gpus.are_shared ? host : NULL, NULL},
        .output = output,
        .orphan_signal = SIGKILL,
    };
    enum status status = process_launch(&launch, out, err);
    text_free(&visible);
    free(variable);
    free(program);
    return status;
}

enum status child_spawn(struct loop *loop, const struct agent_settings *node, const SpawnOrder *order,
                        struct child **out, struct error *err)
{
    int output[2];
    if (pipe2(output, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "make a pipe");

    pid_t pid = 0;
    enum status status = launch_actor(node, order, output[1], &pid, err);
    close(output[1]);
    if (status != STATUS_OK) {
        close(output[0]);
        return status;
    }
    fcntl(output[0], F_SETFL, O_NONBLOCK);

    struct child *child = memory_new(1, sizeof *child);
    *child = (struct child){.loop = loop, .id = ACTOR_ID__INIT, .pid = pid, .output = output[0]};
    child->id.job = order->actor->job;
    child->id.worker = order->actor->worker;
    *out = child;
    return STATUS_OK;
}

static void kill_group(void *context)
{
    struct child *child = context;
    child->killed = true;
    kill(-child->pid, SIGKILL);
    kill(child->pid, SIGKILL); /* in case it has left its group */
}

void child_stop(struct child *child, int64_t grace_ms)
{
    if (!child->told_to_stop || clock_milliseconds() + grace_ms < child->grace.due)
        timer_start(child->loop, &child->grace, grace_ms, kill_group, child);
    if (!child->told_to_stop)
        kill(child->pid, SIGTERM);
    child->told_to_stop = true;
}

struct phrase child_reap(struct child *child)
{
    kill(-child->pid, SIGKILL); /* before the wait, while the id cannot belong to anyone else */
    int wait_status = 0;
    waitpid(child->pid, &wait_status, 0);

    struct phrase fault = {""};
    if (!child->killed && (!child->told_to_stop || wait_status != 0))
        snprintf(fault.string, sizeof fault.string, "(pid %d) %.64s", child->pid,
                 phrase_wait_status(wait_status).string);
    return fault;
}

void child_destroy(struct child *child)
{
    timer_stop(child->loop, &child->grace);
    watch_stop(child->watch);
    close(child->output);
    free(child);
}
