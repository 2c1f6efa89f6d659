/* `troupe run`: starts a private cluster, submits the job to it, and follows it to its end. */
#include "base/clock.h"
#include "base/file.h"
#include "base/signals.h"
#include "cli/allocation.h"
#include "cli/dashboard.h"
#include "cli/local.h"
#include "cli/preflight.h"
#include "cli/progress.h"
#include "cli/requeue.h"
#include "cli/run_checks.h"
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
    struct slurm slurm;
    struct allocation allocation;
    struct attempt attempt;
    const char *requeue_for; /* NULL unless Slurm should start it again */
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
    } else if (caught == SIGURG && !run->slurm.job) {
        return;
    } else if (caught == SIGUSR2 || (caught == SIGUSR1 && run->job->n_command > 0 && !run->slurm.is_step)) {
        /* The node would signal all of a command's processes, and the scheduler tells only its program. */
        pid_t messenger =
            caught == SIGUSR1 && run->progress.has_trained ? run->cluster.scheduler : run->cluster.node;
        if (messenger)
            kill(messenger, caught);
    } else if (!run->interruption) {
        run->interruption = caught == SIGINT ? string_copy("interrupted by Ctrl-C (SIGINT)")
                                             : string_format("interrupted by SIG%s", signal_name(caught));
        if (caught == SIGURG || (caught == SIGUSR1 && run->slurm.is_step))
            run->requeue_for = "the signal says that its time is nearly up";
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

/* A machine that is alone takes all the workers, however few its cores. */
static enum status start_nodes(struct run *run, struct error *err)
{
    const JobSpec *job = run->job;
    struct local_node node = {"local", job->workers->max * job->resources->cpus, job->resources->gpus > 0};
    if (!run->allocation.folder)
        return local_start_node(&run->cluster, node, err);

    node.name = run->slurm.node;
    node.cpus = run->slurm.cpus;
    enum status status = local_start_node(&run->cluster, node, err);
    return status == STATUS_OK ? allocation_await_nodes(&run->allocation, &run->client, job, err) : status;
}

static enum status start_cluster(struct run *run, const char *folder, struct error *err)
{
    run->cluster = (struct local_cluster){run->allocation.host, .file = run->allocation.cluster_file};
    enum status status = signals_catch(SIGNALS_OF_PARENT, &run->signals, err);
    if (status == STATUS_OK && run->allocation.folder)
        status = allocation_describe(&run->allocation, run->job, err);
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
    return status == STATUS_OK ? start_nodes(run, err) : status;
}

/* The nodes have been found to suit the job's labels. An allocation's are all for this job, so it spreads. */
static enum status submit(struct run *run, struct error *err)
{
    JobSpec here = *run->job;
    here.n_labels = 0;
    if (!run->allocation.folder || strcmp(here.placement, "pack") == 0)
        here.placement = run->allocation.folder ? "spread" : "pack";

    Submission *submission = submission_of_job(&here, run->job);
    submission->may_be_requeued = run->slurm.job != NULL;
    submission->identity = run->attempt.identity;
    submission->continues = run->attempt.continues;
    enum status status = client_submit(&run->client, submission, &run->watching.job, err);
    message_free(submission);
    return status;
}

static enum status supervise(struct run *run, const char *folder, struct error *err)
{
    run->watching = (struct watching){.end_journal = UINT32_MAX, .line = show_line, .context = run};
    run->watching.is_unbuffered = run->job->n_command > 0 && run->job->workers->max == 1;
    enum status status = start_cluster(run, folder, err);
    if (status == STATUS_OK && run->attempt.continues)
        status = attempt_skip_output(folder, &run->watching, err);
    if (status == STATUS_OK)
        status = submit(run, err);
    if (status == STATUS_OK)
        status = client_await_job(&run->client, &run->watching, err);
    bool has_ended = status == run->watching.outcome;

    if (status != STATUS_OK && !run->interruption && allocation_has_lost_node(&run->allocation, &run->client))
        run->requeue_for = "the run has lost a node";

    run->progress.wake_fd = -1;
    progress_clear(&run->progress);
    if (run->cluster.failure.message[0] && run->allocation.folder && !run->interruption)
        run->requeue_for = "the run has lost its first node";
    allocation_close(&run->allocation);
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

/* Under Slurm the folder also learns how this start ended, before the job is requeued. */
static enum status run_attempt(struct run *run, const char *folder, struct error *err)
{
    if (!run->slurm.job)
        return supervise(run, folder, err);
    if (run->attempt.continues)
        fprintf(stderr, "troupe: Slurm job %s was requeued, and its run in %s %s\n", run->slurm.job, folder,
                run->attempt.has_succeeded ? "has already succeeded" : "goes on");
    if (run->attempt.has_succeeded)
        return STATUS_OK;

    enum status status = attempt_record(&run->slurm, &run->attempt, folder, ATTEMPT_UNFINISHED, err);
    if (status == STATUS_OK)
        status = supervise(run, folder, err);
    if (status == STATUS_OK || run->interruption)
        attempt_record(&run->slurm, &run->attempt, folder,
                       status == STATUS_OK ? ATTEMPT_SUCCEEDED : ATTEMPT_INTERRUPTED, &(struct error){0});
    return status;
}

/* Every check comes before the results folder is created. */
static enum status run_checked_job(struct run *run, const char *const *given, char **folder,
                                   struct error *err)
{
    enum status status = trace_check(given[FLAG_TRACE], err);
    if (status == STATUS_OK)
        status = dashboard_listen(&run->dashboard, given[FLAG_DASHBOARD], NULL, err);
    if (status == STATUS_OK && run->slurm.job)
        status = attempt_prepare(&run->slurm, run->job, folder, &run->attempt, err);
    if (status == STATUS_OK && !*folder)
        status = local_claim_folder(run->job->name, folder, err);
    if (status != STATUS_OK)
        return status;

    status = run_attempt(run, *folder, err);
    if (given[FLAG_TRACE] && run->watching.job) {
        char *lines = path_join(*folder, OUTPUT_TRACE);
        status = trace_export(lines, given[FLAG_TRACE], status, err);
        free(lines);
    }
    return status;
}

static enum status check_and_run(struct run *run, const struct arguments *arguments, struct error *err)
{
    struct preflight checked;
    size_t nodes = (size_t)run->slurm.tasks;
    enum status status = preflight_check(arguments, nodes, &checked, err);
    if (status != STATUS_OK)
        return status;

    bool is_command = checked.job->n_command > 0;
    run->job = checked.job;
    progress_start(&run->progress, checked.total_steps, checked.job->trainer->log_every);
    run->progress.passes_output = is_command;
    char *folder = arguments->values[FLAG_OUT] ? string_copy(arguments->values[FLAG_OUT]) : NULL;

    status = run_check_nodes(&checked, nodes, err);
    if (status == STATUS_OK)
        status = run_checked_job(run, arguments->values, &folder, err);
    if (status == STATUS_OK && !is_command && run->watching.job)
        print_summary(run, folder);
    else if (status == STATUS_OK && run->progress.has_trained) /* stdout is the command's */
        progress_print(&run->progress, "results in %s", folder);
    if ((run->interruption || run->requeue_for) &&
        status != STATUS_OK) { /* main's own printing could block */
        progress_print(&run->progress, "troupe: %s", err->message);
        err->message[0] = '\0';
    }

    free(folder);
    free(run->interruption);
    free(run->watching.offsets);
    progress_free(&run->progress);
    message_free(checked.job);
    return status;
}

static enum status run_job(const struct arguments *arguments, struct error *err)
{
    exit_on_interrupt();

    struct run run = {0};
    const char *out = arguments->values[FLAG_OUT];
    enum status status = slurm_detect(arguments, &run.slurm, err);
    if (status == STATUS_OK && run.slurm.is_step)
        signals_hold_warnings();
    if (status == STATUS_OK && run.slurm.task > 0)
        return allocation_serve(&run.slurm, out, err);

    if (status == STATUS_OK && run.slurm.tasks > 1)
        status = allocation_open(&run.slurm, out, &run.allocation, err);
    if (status == STATUS_OK)
        status = check_and_run(&run, arguments, err);
    allocation_close(&run.allocation);
    if (status != STATUS_OK && run.requeue_for)
        slurm_requeue(&run.slurm, run.requeue_for);
    return status;
}

const struct command command_run = {
    .name = "run",
    .usage = "JOB.yaml [--out DIR] [--set KEY=VALUE]... [--resume FROM] [--dashboard HOST:PORT]\n"
             "       troupe run -n N [-r FILE] [--env NAME]... [OPTIONS] -- COMMAND...",
    .summary = "trains a job, or runs copies of a command, on this machine",
    .details =
        "Checks the job, then trains it on as many local workers as it asks for. The results folder gets\n"
        "model.safetensors, events.jsonl, checkpoints, the resolved job.yaml and logs. An earlier run is never\n"
        "overwritten. `troupe keys` lists what a job file can say. A command is started as torchrun would.\n"
        "Ctrl-C stops training after a checkpoint, and goes on to a command. A second one kills.\n"
        "`srun troupe run` uses all the nodes of a Slurm job, and goes on when that is requeued.",
    .flags = TAKES(COPIES) | TAKES(OUT) | TAKES(JOB_NAME) | TAKES(SET) | TAKES(REQUIREMENTS) | TAKES(ENV) |
             TAKES(SECRET) | TAKES(RESUME) | TAKES(DASHBOARD) | TAKES(TRACE),
    .operand_count = 1,
    .run = run_job,
};
