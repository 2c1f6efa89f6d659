#include "cli/local.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/signals.h"
#include "rpc/client/cluster_file.h"
#include "rpc/job/job.h"
#include "worker/device/cpu/cpu.h"
#include "worker/node/agent.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* `arguments` has room for the program's path first. */
static enum status launch(const struct contact *contact, const char **arguments, int extra, pid_t *out,
                          struct error *err)
{
    char *program = path_of_program(), *variable = contact_export(contact);
    arguments[0] = program;
    struct launch child = {
        .arguments = arguments,
        .environment = (const char *const[]){variable, NULL},
        .output = STDERR_FILENO,
        .errors = STDERR_FILENO,
        .extra = extra,
        .orphan_signal = SIGTERM,
        .shares_input = true,
    };
    enum status status = process_launch(&child, out, err);
    free(variable);
    free(program);
    return status;
}

enum status local_start_scheduler(struct local_cluster *cluster, const char *results, int *ready,
                                  struct error *err)
{
    int ends[2];
    enum status status = contact_create_private(&cluster->contact, err);
    if (status != STATUS_OK)
        return status;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_set_errno(err, STATUS_FAILED, "make a pipe");

    const char *alone[] = {NULL, "_scheduler", "--", results, NULL};
    const char *with_nodes[] = {NULL,          "_scheduler", "--advertise", cluster->host, "--cluster",
                                cluster->file, "--",         results,       NULL};
    status = launch(&cluster->contact, cluster->host ? with_nodes : alone, ends[1], &cluster->scheduler, err);
    close(ends[1]);
    *ready = ends[0];
    return status;
}

enum status local_start_node(struct local_cluster *cluster, struct local_node node, struct error *err)
{
    struct contact contact = cluster->contact;
    if (cluster->file && cluster_file_read(cluster->file, &contact, err) != STATUS_OK)
        return STATUS_FAILED;

    char cpus[24];
    snprintf(cpus, sizeof cpus, "%" PRId64, node.cpus);
    const char *arguments[] = {NULL, "_node", "--", node.name, cpus, node.has_gpus ? "gpus" : "no-gpus",
                               NULL};
    return launch(&contact, arguments, 0, &cluster->node, err);
}

enum status local_serve_node(const struct contact *contact, struct local_node node, struct error *err)
{
    struct agent_settings settings = {*contact, node.name, "127.0.0.1", node.cpus, .is_private = true};
    settings.memory = contact_is_private(contact) ? INT64_MAX / 2 /* alone, it takes all the workers */
                                                  : (int64_t)machine_ram();
    char *host = NULL;
    enum status status = node.has_gpus ? gpus_discover(&settings.gpus, err) : STATUS_OK;
    if (status == STATUS_OK && !contact_is_private(contact)) {
        status = contact_find_own_host(contact, &host, err);
        settings.host = host;
        strings_add(&settings.labels, local_kernels_label());
    }
    if (status == STATUS_OK)
        status = agent_serve(&settings, err);
    strings_free(&settings.labels);
    free(host);
    return status;
}

static bool reap(struct local_cluster *cluster, pid_t *pid, const char *name)
{
    int wait_status;
    if (*pid == 0 || waitpid(*pid, &wait_status, WNOHANG) != *pid)
        return false;

    if (wait_status != 0 && !cluster->failure.message[0])
        error_format(&cluster->failure, "the %s (pid %d) %s", name, *pid,
                     format_wait_status(wait_status).string);
    *pid = 0;
    return true;
}

bool local_reap(struct local_cluster *cluster)
{
    bool scheduler = reap(cluster, &cluster->scheduler, "scheduler");
    return reap(cluster, &cluster->node, "node agent") || scheduler;
}

void local_signal(const struct local_cluster *cluster, int number)
{
    if (cluster->scheduler)
        kill(cluster->scheduler, number);
    if (cluster->node)
        kill(cluster->node, number);
}

void local_stop(struct local_cluster *cluster, int signals, int64_t timeout_ms)
{
    local_signal(cluster, SIGTERM);
    for (int64_t deadline = clock_milliseconds() + timeout_ms;;) {
        local_reap(cluster);
        int64_t left = deadline - clock_milliseconds();
        if ((!cluster->scheduler && !cluster->node) || left <= 0)
            break;
        poll(&(struct pollfd){signals, POLLIN, 0}, 1, (int)left);
        signals_next(signals, NULL);
    }
    process_kill_descendants();
}

char *local_kernels_label(void)
{
    struct text label = {0};
    text_printf(&label, JOB_KERNELS_LABEL "=");
    cpu_name_kernels(&label);
    return label.data;
}

enum status local_claim_folder(const char *name, char **out, struct error *err)
{
    char *stem = string_copy(name);
    for (char *c = stem; *c; c++)
        if (isascii(*c) && !isalnum((unsigned char)*c) && *c != '_' && (c == stem || !strchr("-.", *c)))
            *c = '_';

    enum status status = folder_create(LOCAL_RUNS, err);
    for (unsigned number = 1; status == STATUS_OK; number++) {
        free(*out);
        *out = string_format(LOCAL_RUNS "/%s-%u", stem, number);
        if (mkdir(*out, S_IRWXU) == 0)
            break;
        if (errno != EEXIST)
            status = error_set_errno(err, STATUS_INVALID, "create the folder %s", *out);
    }
    free(stem);
    return status;
}
