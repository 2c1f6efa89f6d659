#include "cli/slurm.h"

#include "base/machine.h"
#include "base/process.h"
#include "rpc/client/attach.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

static const char *variable(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static enum status read_number(const char *name, int64_t *out, struct error *err)
{
    return argument_integer(name, variable(name, NULL), 0, INT32_MAX, out, err);
}

/* Of the words that say what to run. Those that say how to watch it may name the node. */
static uint64_t digest_of(const struct arguments *arguments)
{
    struct text all = {0};
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        for (size_t i = 0; flag != FLAG_DASHBOARD && flag != FLAG_TRACE && i < arguments->lists[flag].count;
             i++)
            text_printf(&all, "%s=%s%c", flags[flag].name, arguments->lists[flag].items[i], '\0');
    for (char **operand = arguments->operands; *operand; operand++)
        text_printf(&all, "%s%c", *operand, '\0');

    uint64_t digest = XXH3_64bits(all.data, all.length);
    text_free(&all);
    return digest;
}

/* One task of an array has the array's own id, which to scontrol means all of them. */
static const char *job_id(void)
{
    static char of_task[64];
    const char *id = variable("SLURM_JOB_ID", "");
    if (strcmp(id, variable("SLURM_ARRAY_JOB_ID", "")) != 0)
        return id;
    snprintf(of_task, sizeof of_task, "%s_%s", id, variable("SLURM_ARRAY_TASK_ID", ""));
    return of_task;
}

static enum status read_step(struct slurm *slurm, struct error *err)
{
    int64_t nodes = 1;
    enum status status = read_number("SLURM_STEP_NUM_TASKS", &slurm->tasks, err);
    if (status == STATUS_OK)
        status = read_number("SLURM_STEP_NUM_NODES", &nodes, err);
    if (status == STATUS_OK)
        status = read_number("SLURM_PROCID", &slurm->task, err);
    if (status == STATUS_OK)
        status = read_number("SLURM_CPUS_ON_NODE", &slurm->cpus, err);
    if (status == STATUS_OK && slurm->tasks != nodes)
        return error_set(err, STATUS_INVALID,
                         "srun started %" PRId64 " tasks on %" PRId64
                         " node%s, but troupe starts the workers itself, "
                         "and needs one task on each node: use --ntasks-per-node=1, with --cpus-per-task and "
                         "--gpus-per-node for the workers",
                         slurm->tasks, nodes, nodes == 1 ? "" : "s");
    return status;
}

/* As in a shell from salloc or `srun --pty`. Their variables prove nothing, since sbatch passes them on. */
static bool is_typed_by_hand(void)
{
    int64_t task = 0;
    read_number("SLURM_TASK_PID", &task, &(struct error){0});
    int terminal = task == getpid() ? -1 : open("/dev/tty", O_RDONLY | O_CLOEXEC);
    if (terminal >= 0)
        close(terminal);
    return terminal >= 0;
}

/* A person, a job's own worker, and a program that sends us its job on stdin may all have Slurm's variables,
 * but would not start us in the same way again, nor on every node. */
enum status slurm_detect(const struct arguments *arguments, struct slurm *out, struct error *err)
{
    *out = (struct slurm){.tasks = 1};
    bool has_piped_job = !arguments->values[FLAG_COPIES] && strcmp(arguments->operands[0], "-") == 0;
    if (!variable("SLURM_JOB_ID", NULL) || getenv(ATTACH_VARIABLE) || has_piped_job || is_typed_by_hand())
        return STATUS_OK;

    *out = (struct slurm){
        .job = job_id(),
        .cluster = variable("SLURM_CLUSTER_NAME", ""),
        .step = variable("SLURM_STEP_ID", ""),
        .node = variable("SLURMD_NODENAME", "local"),
        .launch_host = variable("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1"),
        .tasks = 1,
        .cpus = machine_cores(),
        .is_step = variable("SLURM_STEP_NUM_TASKS", NULL),
        .arguments = digest_of(arguments),
    };
    enum status status = read_number("SLURM_RESTART_COUNT", &out->restarts, err);
    return status == STATUS_OK && out->is_step ? read_step(out, err) : status;
}

void slurm_requeue(const struct slurm *slurm, const char *why)
{
    struct error err;
    struct text ignored = {0};
    fprintf(stderr, "troupe: %s; requeueing Slurm job %s\n", why, slurm->job);
    if (process_capture((const char *const[]){"scontrol", "requeue", slurm->job, NULL}, NULL, &ignored,
                        &err) != STATUS_OK)
        fprintf(stderr, "troupe: it was not requeued: %s; in a new job, go on with --resume\n", err.message);
    text_free(&ignored);
}
