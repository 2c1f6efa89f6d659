/* `troupe run`: starts a private cluster, submits the job to it, and follows it to its end. */
#include "base/clock.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/signals.h"
#include "cli/dashboard.h"
#include "cli/local.h"
#include "cli/preflight.h"
#include "cli/progress.h"
#include "cli/trace.h"
#include "rpc/client/watch.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    START_MS = 30000,
    NOTICE_MS = 1000, /* an interrupted run that takes longer says why */
    FINAL_STATUS_MS =
        1000,             /* for the scheduler to say how the job ended, once it or the node agent has died */
    KILL_STATUS_MS = 400, /* for the same, once the workers are being killed */
    FAILED_EXIT_MS = 300,
    EXIT_MS = 5000,
};

struct run {
    const JobSpec *job;
    struct local_cluster cluster;
    struct dashboard_process dashboard;
    struct client client;
    struct watching watching;
    struct progress progress;
    int signals, ready;
    bool is_ready;
    struct watch *readiness;
    struct timer deadline, notice;
    char *interruption; /* NULL until a signal comes */
};

static void give_up(void *context)
{
    struct run *run = context;
    run->client.is_abandoned = run->is_ready = true;
}

static void note_readiness(void *context)
{
    struct run *run = context;
    watch_stop(run->readiness);
    run->is_ready = true;
}

static void explain_wait(void *context)
{
    struct run *run = context;
    progress_print(&run->progress, "troupe: waiting for %s; Ctrl-C again kills the workers",
                   run->job->n_command > 0 && !run->progress.has_trained ? "the command to stop"
                                                                         : "the last checkpoint");
}

/* How long the workers may take is for the scheduler to say. */
static void cancel(struct run *run, int number, bool kills)
{
    run->progress.is_interrupted = true;
    if (!run->watching.job) {
        give_up(run);
        return;
    }

    Cancellation cancellation = CANCELLATION__INIT;
    cancellation.job = run->watching.job;
    cancellation.reason = run->interruption;
    cancellation.grace_ms = kills ? 0 : -1;
    cancellation.signal = number;
    local_signal(&run->cluster, SIGCONT);
    client_tell(&run->client, "Cancel", &cancellation, NULL, NULL); /* the watch tells how it went */
    if (kills)
        timer_start(run->client.loop, &run->deadline, KILL_STATUS_MS, give_up, run);
    else
        timer_start(run->client.loop, &run->notice, NOTICE_MS, explain_wait, run);
}

/* Cancels the job once stdout cannot be written, as when `head` has exited. */
static void show_line(void *context, uint32_t journal, const char *text, size_t length)
{
    struct run *run = context;
    progress_line(&run->progress, journal, text, length);
    if (run->progress.stdout_errno && !run->interruption) {
        run->interruption = string_copy("its output could not be written");
        cancel(run, SIGTERM, false);
    }
}

/* Only a person's second signal kills: a terminal that closes sends SIGHUP twice, and a batch system follows
 * its warning with SIGTERM. */
static void take_signal(struct run *run, int caught)
{
    if (caught == SIGCHLD) {
        if (local_reap(&run->cluster))
            timer_start(run->client.loop, &run->deadline, FINAL_STATUS_MS, give_up, run);
    } else if (caught == SIGUSR2 || (caught == SIGUSR1 && run->job->n_command > 0)) {
        /* The node would signal all of a command's processes, and the scheduler tells only its program. */
        pid_t messenger =
            caught == SIGUSR1 && run->progress.has_trained ? run->cluster.scheduler : run->cluster.node;
        if (messenger)
            kill(messenger, caught);
    } else if (!run->interruption) {
        run->interruption = caught == SIGINT ? string_copy("interrupted by Ctrl-C (SIGINT)")
                                             : string_format("interrupted by SIG%s", signal_name(caught));
        cancel(run, caught, false);
    } else if (caught == SIGINT || caught == SIGQUIT) {
        cancel(run, caught, true);
    }
}

static void take_signals(void *context)
{
    struct run *run = context;
    for (int caught; (caught = signals_next(run->signals, NULL));)
        take_signal(run, caught);
}

static enum status start_cluster(struct run *run, const char *folder, struct error *err)
{
    enum status status = signals_catch(SIGNALS_OF_PARENT, &run->signals, err);
    if (status == STATUS_OK)
        status = local_start_scheduler(&run->cluster, folder, &run->ready, err);
    if (status == STATUS_OK)
        status = loop_create(&run->client.loop, err);
    if (status == STATUS_OK)
        status = watch_start(run->client.loop, run->signals, take_signals, run, NULL, err);
    if (status == STATUS_OK)
        status = watch_start(run->client.loop, run->ready, note_readiness, run, &run->readiness, err);
    if (status != STATUS_OK)
        return status;

    run->progress.wake_fd = run->signals;
    run->progress.on_wake = take_signals;
    run->progress.context = run;
    run->client.contact = run->cluster.contact;
    if (!loop_await_flag(run->client.loop, &run->is_ready, clock_milliseconds() + START_MS))
        return error_set(err, STATUS_FAILED, "the scheduler did not start");
    status = dashboard_start(&run->dashboard, &run->cluster.contact, NULL, folder, err);
    if (status != STATUS_OK)
        return status;
    return local_start_node(&run->cluster, run->job->workers->max * run->job->resources->cpus,
                            run->job->resources->gpus > 0, err);
}

/* The node has been found to suit the job's labels and placement, and need not wait for that. */
static enum status submit(struct run *run, struct error *err)
{
    JobSpec here = *run->job;
    here.n_labels = 0;
    here.placement = "pack";
    return client_submit_job(&run->client, &here, run->job, &run->watching.job, err);
}

static enum status supervise(struct run *run, const char *folder, struct error *err)
{
    run->watching = (struct watching){.end_journal = UINT32_MAX, .line = show_line, .context = run};
    run->watching.is_unbuffered = run->job->n_command > 0 && run->job->workers->max == 1;
    enum status status = start_cluster(run, folder, err);
    if (status == STATUS_OK)
        status = submit(run, err);
    if (status == STATUS_OK)
        status = client_await_job(&run->client, &run->watching, err);
    bool has_ended = status == run->watching.outcome;

    run->progress.wake_fd = -1;
    progress_clear(&run->progress);
    dashboard_stop(&run->dashboard);
    local_stop(&run->cluster, run->signals, status == STATUS_OK ? EXIT_MS : FAILED_EXIT_MS);
    client_close(&run->client);
    exit_on_interrupt();

    if (run->progress.stdout_errno)
        return error_set(err, STATUS_FAILED, "write to standard output: %s",
                         strerror(run->progress.stdout_errno));
    if (run->interruption && !has_ended)
        return error_set(err, STATUS_INTERRUPTED, "%s", run->interruption);
    if (run->cluster.failure.message[0])
        return error_set(err, STATUS_FAILED, "%s", run->cluster.failure.message);
    if (status == STATUS_INTERRUPTED && !run->interruption) /* someone else shut our scheduler down */
        return has_ended ? STATUS_FAILED
                         : error_set(err, STATUS_FAILED, "the scheduler or the node agent did not carry on");
    return status;
}

/* Fails now, rather than by the kernel's OOM killer a minute from now. A GPU reports its own lack of memory
 * at once. */
static enum status check_memory(const struct preflight *checked, struct error *err)
{
    size_t each = memory_total(checked->memory);
    if (strcmp(checked->job->device, "cuda") == 0 ||
        each <= machine_memory() / (size_t)checked->job->workers->max)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%" PRId64 " workers need %s each, and this machine has %s; "
                     "a smaller model, trainer.zero_stage: 2 or trainer.micro_batch_size would help",
                     checked->job->workers->max, format_bytes(each).string,
                     format_bytes(machine_memory()).string);
}

/* This machine is the one node, and has only the label that every node has. */
static enum status check_placement(const JobSpec *job, struct error *err)
{
    if (strcmp(job->placement, "strict_spread") == 0 && job->workers->max > 1)
        return error_set(err, STATUS_INVALID,
                         "placement: strict_spread needs a node for each worker, and `run` has one; "
                         "submit the job, or drop the key with --set placement=");

    char *ours = local_kernels_label();
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < job->n_labels; i++)
        if (strcmp(job->labels[i], ours) != 0)
            status = error_set(
                err, STATUS_INVALID,
                "labels: the job needs %s, and this machine has only %s, whose first part follows "
                "TROUPE_KERNELS; submit the job, or change its labels, or drop them with --set labels=",
                format_quoted(job->labels[i]).string, ours);
    free(ours);
    return status;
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

/* Every check comes before the results folder is created. */
static enum status run_checked_job(struct run *run, const char *const *given, char **folder,
                                   struct error *err)
{
    enum status status = trace_check(given[FLAG_TRACE], err);
    if (status == STATUS_OK)
        status = dashboard_listen(&run->dashboard, given[FLAG_DASHBOARD], NULL, err);
    if (status == STATUS_OK && !*folder)
        status = local_claim_folder(run->job->name, folder, err);
    if (status != STATUS_OK)
        return status;

    status = supervise(run, *folder, err);
    if (given[FLAG_TRACE] && run->watching.job) {
        char *lines = path_join(*folder, OUTPUT_TRACE);
        status = trace_export(lines, given[FLAG_TRACE], status, err);
        free(lines);
    }
    return status;
}

static enum status run_job(const struct arguments *arguments, struct error *err)
{
    exit_on_interrupt();

    struct preflight checked;
    enum status status = preflight_check(arguments, true, &checked, err);
    if (status != STATUS_OK)
        return status;

    bool is_command = checked.job->n_command > 0;
    struct run run = {.job = checked.job};
    progress_start(&run.progress, checked.total_steps, checked.job->trainer->log_every);
    run.progress.passes_output = is_command;
    char *folder = arguments->values[FLAG_OUT] ? string_copy(arguments->values[FLAG_OUT]) : NULL;

    status = check_placement(checked.job, err);
    if (status == STATUS_OK)
        status = check_memory(&checked, err);
    if (status == STATUS_OK)
        status = run_checked_job(&run, arguments->values, &folder, err);
    if (status == STATUS_OK && !is_command)
        print_summary(&run, folder);
    else if (status == STATUS_OK && run.progress.has_trained) /* stdout is the command's */
        progress_print(&run.progress, "results in %s", folder);
    if (run.interruption && status != STATUS_OK) { /* main's own printing could block */
        progress_print(&run.progress, "troupe: %s", err->message);
        err->message[0] = '\0';
    }

    free(folder);
    free(run.interruption);
    progress_free(&run.progress);
    message_free(checked.job);
    return status;
}

const struct command command_run = {
    .name = "run",
    .usage =
        "JOB.yaml [--out DIR] [--set KEY=VALUE]... [--resume FROM] [--dashboard HOST:PORT] [--trace FILE]\n"
        "       troupe run -n N [-r FILE] [--env NAME]... [--out DIR] [--set KEY=VALUE]... [--resume FROM] -- COMMAND...",
    .summary = "trains a job, or runs copies of a command, on this machine",
    .details =
        "Checks the job, then trains it on as many local workers as it asks for. The results folder gets\n"
        "model.safetensors, events.jsonl, checkpoints, the resolved job.yaml and logs. An earlier run is never\n"
        "overwritten. `troupe keys` lists what a job file can say. A command is started as torchrun would.\n"
        "Ctrl-C stops training after a checkpoint, and goes on to a command. A second one kills.",
    .flags = TAKES(COPIES) | TAKES(OUT) | TAKES(SET) | TAKES(REQUIREMENTS) | TAKES(ENV) | TAKES(RESUME) |
             TAKES(DASHBOARD) | TAKES(TRACE),
    .operand_count = 1,
    .run = run_job,
};
