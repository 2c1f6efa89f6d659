/* `troupe run`: starts a private cluster, submits the job to it, and follows it to its end. */
#include "base/machine.h"
#include "base/memory.h"
#include "base/signals.h"
#include "cli/local.h"
#include "cli/preflight.h"
#include "cli/progress.h"
#include "rpc/client/client.h"
#include "rpc/proto/message.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* An interrupted run is over within two seconds, however its processes behave. */
enum { GRACE_MS = 1000, WIND_DOWN_MS = 1400, HASTY_EXIT_MS = 300, EXIT_MS = 5000, START_MS = 30000 };

struct run {
    const JobSpec *job;
    struct loop *loop;
    struct local_cluster cluster;
    struct client *client;
    struct progress progress;
    int signals, ready;
    struct watch *readiness;
    struct timer deadline;

    const char *interruption; /* NULL until a signal comes */
    bool has_ended;           /* as the scheduler reported */
    enum status status;
    struct error *err;
};

static void show_event(void *context, const char *json)
{
    progress_event(&((struct run *)context)->progress, json);
}

static void show_output(void *context, uint32_t rank, const char *line)
{
    progress_say(&((struct run *)context)->progress, "[rank %u] %s", rank, line);
}

static void take_outcome(void *context, enum status status, const char *error)
{
    struct run *run = context;
    run->has_ended = true;
    run->status = error_set(run->err, status, "%s", error);
    loop_stop(run->loop);
}

static void give_up(void *context)
{
    struct run *run = context;
    run->status = error_set(run->err, STATUS_FAILED, "the scheduler or the node agent did not carry on");
    loop_stop(run->loop);
}

static void submit(void *context)
{
    struct run *run = context;
    watch_stop(run->readiness);
    timer_stop(run->loop, &run->deadline);

    run->status = local_start_node(&run->cluster, run->job->workers * run->job->resources->cpus,
                                   run->job->resources->gpus > 0, run->err);
    if (run->status == STATUS_OK)
        run->client = client_submit(run->loop, &run->cluster.contact, run->job,
                                    &(struct job_listener){show_event, show_output, take_outcome, run});
    else
        loop_stop(run->loop);
}

static const char *describe_interruption(int caught)
{
    return caught == SIGINT    ? "interrupted by Ctrl-C (SIGINT)"
           : caught == SIGTERM ? "interrupted by SIGTERM"
                               : "interrupted by SIGHUP";
}

static void interrupt(struct run *run, int caught)
{
    bool is_repeated = run->interruption != NULL;
    if (!is_repeated)
        run->interruption = describe_interruption(caught);
    run->progress.is_hurried = true;
    if (!run->client) {
        give_up(run);
        return;
    }

    client_cancel(run->client, run->interruption, is_repeated ? 0 : GRACE_MS);
    if (!is_repeated)
        timer_start(run->loop, &run->deadline, WIND_DOWN_MS, give_up, run);
}

static void take_signals(void *context)
{
    struct run *run = context;
    for (int caught; (caught = signals_next(run->signals, NULL));) {
        if (caught != SIGCHLD)
            interrupt(run, caught);
        else if (local_reap(&run->cluster) && !run->interruption) /* a scheduler that lives reports first */
            timer_start(run->loop, &run->deadline, GRACE_MS, give_up, run);
    }
}

static enum status follow(struct run *run, const char *folder)
{
    enum status status = signals_catch(true, &run->signals, run->err);
    if (status == STATUS_OK)
        status = local_start_scheduler(&run->cluster, folder, &run->ready, run->err);
    if (status == STATUS_OK)
        status = loop_create(&run->loop, run->err);
    if (status == STATUS_OK)
        status = watch_start(run->loop, run->signals, take_signals, run, NULL, run->err);
    if (status == STATUS_OK)
        status = watch_start(run->loop, run->ready, submit, run, &run->readiness, run->err);
    if (status != STATUS_OK)
        return status;

    run->progress.wake = run->signals;
    timer_start(run->loop, &run->deadline, START_MS, give_up, run);
    loop_run(run->loop);
    return run->status;
}

static void leave_at_once(int caught)
{
    static const char message[] = "troupe: interrupted\n";
    (void)caught;
    bool has_room = poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, 0) == 1;
    _exit(has_room && write(STDERR_FILENO, message, sizeof message - 1) < 0 ? 1 : 130);
}

/* For before the cluster starts and after it has stopped, when there is nothing to clean up. */
static void exit_on_interrupt(void)
{
    signal(SIGINT, leave_at_once);
    signal(SIGTERM, leave_at_once);
}

static enum status supervise(struct run *run, const char *folder)
{
    enum status status = follow(run, folder);
    progress_clear(&run->progress);
    local_stop(&run->cluster, run->signals, status == STATUS_OK ? EXIT_MS : HASTY_EXIT_MS);
    client_destroy(run->client);
    loop_destroy(run->loop);
    exit_on_interrupt();

    if (run->interruption && !run->has_ended)
        return error_set(run->err, STATUS_INTERRUPTED, "%s", run->interruption);
    if (run->cluster.fault.message[0])
        return error_set(run->err, STATUS_FAILED, "%s", run->cluster.fault.message);
    if (status == STATUS_INTERRUPTED && !run->interruption) /* someone else shut our scheduler down */
        return STATUS_FAILED;
    return status;
}

/* Claims runs/NAME-N by creating it. The caller frees *out. */
static enum status claim_folder(const char *name, char **out, struct error *err)
{
    char *stem = string_copy(name);
    for (char *c = stem; *c; c++)
        if (isascii(*c) && !isalnum((unsigned char)*c) && *c != '_' && (c == stem || !strchr("-.", *c)))
            *c = '_';

    enum status status = folder_create("runs", err);
    for (unsigned number = 1; status == STATUS_OK; number++) {
        free(*out);
        *out = string_format("runs/%s-%u", stem, number);
        if (mkdir(*out, 0777) == 0)
            break;
        if (errno != EEXIST)
            status = error_set_errno(err, STATUS_INVALID, "create the folder %s", *out);
    }
    free(stem);
    return status;
}

/* Better said now than by the kernel's killer, a minute from now. A GPU says so itself, at once. */
static enum status check_memory(const struct preflight *facts, struct error *err)
{
    size_t each = memory_total(facts->memory);
    if (strcmp(facts->job->device, "cuda") == 0 || each <= machine_memory() / (size_t)facts->job->workers)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%" PRId64 " workers need %s each, and this machine has %s; "
                     "a smaller model, trainer.zero_stage: 2 or trainer.micro_batch_size would help",
                     facts->job->workers, phrase_bytes(each).string, phrase_bytes(machine_memory()).string);
}

static void print_summary(const struct run *run, const char *folder)
{
    const struct progress *progress = &run->progress;
    printf("%s: %" PRId64 " steps", run->job->name, progress->step);
    if (progress->step > 0)
        printf("  loss %#.4g", progress->loss);
    if (progress->validation.length > 0)
        printf("  %s", progress->validation.data);
    printf("\nresults in %s\n", folder);
}

static enum status run_job(const struct arguments *arguments, struct error *err)
{
    exit_on_interrupt();

    struct preflight facts;
    enum status status = preflight_check(arguments, &facts, err);
    if (status != STATUS_OK)
        return status;

    struct run run = {.job = facts.job, .err = err};
    progress_start(&run.progress, facts.total_steps, facts.job->trainer->log_every);
    char *folder = arguments->out ? string_copy(arguments->out) : NULL;

    status = check_memory(&facts, err);
    if (status == STATUS_OK && !folder)
        status = claim_folder(facts.job->name, &folder, err);
    if (status == STATUS_OK)
        status = supervise(&run, folder);
    if (status == STATUS_OK)
        print_summary(&run, folder);
    if (run.interruption && status != STATUS_OK) { /* main would wait for room to say it */
        progress_say(&run.progress, "troupe: %s", err->message);
        err->message[0] = '\0';
    }

    free(folder);
    progress_free(&run.progress);
    message_free(facts.job);
    return status;
}

const struct command command_run = {
    .name = "run",
    .usage = "JOB.yaml [--out DIR] [--set KEY=VALUE]...",
    .summary = "trains a job on this machine",
    .details =
        "Checks the job, then trains it on as many local workers as it asks for. The results folder gets\n"
        "model.safetensors, events.jsonl, the resolved job.yaml and logs. An earlier run is never overwritten.\n"
        "`troupe keys` lists what a job file can say.",
    .flags = FLAG_OUT | FLAG_SET,
    .operand_count = 1,
    .run = run_job,
};
