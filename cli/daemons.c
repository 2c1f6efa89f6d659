/* `troupe scheduler` and `troupe node`. */
#include "base/file.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/network.h"
#include "base/scalar.h"
#include "cli/command.h"
#include "cli/dashboard.h"
#include "cli/local.h"
#include "rpc/client/cluster_file.h"
#include "rpc/job/job.h"
#include "scheduler/scheduler.h"
#include "worker/node/isolation.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct dashboard_context {
    struct dashboard_process dashboard;
    char *jobs;
};

static enum status start_dashboard(void *context, const struct contact *contact,
                                   const struct credentials *credentials, struct error *err)
{
    struct dashboard_context *dashboard_context = context;
    return dashboard_start(&dashboard_context->dashboard, contact, credentials, dashboard_context->jobs, err);
}

static enum status run_scheduler(const struct arguments *arguments, struct error *err)
{
    const char *const *values = arguments->values;
    if (!values[FLAG_STATE])
        return error_set(err, STATUS_INVALID, "usage: troupe scheduler %s", command_scheduler.usage);

    char *host;
    struct scheduler_settings settings = {.state = values[FLAG_STATE]};
    if (address_split(values[FLAG_LISTEN] ? values[FLAG_LISTEN] : "127.0.0.1:0", &host, &settings.port,
                      err) != STATUS_OK)
        return error_wrap(err, STATUS_INVALID, "--listen");

    char *outward = host_is_any(host) ? host_outward() : NULL;
    settings.host = host;
    settings.advertised_host = values[FLAG_ADVERTISE] ? values[FLAG_ADVERTISE] : outward ? outward : host;

    struct dashboard_context dashboard_context = {.jobs = path_join(settings.state, SCHEDULER_JOBS)};
    settings.opened = start_dashboard;
    settings.context = &dashboard_context;
    enum status status =
        dashboard_listen(&dashboard_context.dashboard, values[FLAG_DASHBOARD], values[FLAG_ADVERTISE], err);
    settings.dashboard = dashboard_context.dashboard.origin;
    if (status == STATUS_OK)
        status = scheduler_serve(&settings, err);
    dashboard_stop(&dashboard_context.dashboard);
    free(dashboard_context.jobs);
    free(outward);
    free(host);
    return status;
}

const struct command command_scheduler = {
    .name = "scheduler",
    .usage = "--state DIR [--listen HOST:PORT] [--advertise ADDR] [--dashboard HOST:PORT]",
    .summary = "runs a cluster's scheduler",
    .details =
        "Runs until SIGTERM. Once it listens it writes DIR/cluster.yaml, which nodes and clients need, "
        "and which\n"
        "lets whoever has it run code on the nodes. Jobs go on while it is down; "
        "start it again with the same DIR.",
    .flags = TAKES(STATE) | TAKES(LISTEN) | TAKES(DASHBOARD) | TAKES(ADVERTISE),
    .run = run_scheduler,
};

static bool is_one_line(const char *text)
{
    for (const char *c = text; *c; c++)
        if (iscntrl((unsigned char)*c))
            return false;
    return strlen(text) <= 255;
}

static enum status take_labels(const struct strings *given, struct strings *out, struct error *err)
{
    for (size_t i = 0; i < given->count; i++) {
        const char *label = given->items[i];
        if (!strchr(label, '=') || *label == '=' || !is_one_line(label))
            return error_set(err, STATUS_INVALID, "--label: expected KEY=VALUE, found %s",
                             format_quoted(label).string);
        strings_add(out, string_copy(label));
    }

    strings_add(out, local_kernels_label());
    return STATUS_OK;
}

static enum status take_gpu_list(const char *list, struct gpus *out, struct error *err)
{
    for (const char *entry = list; *entry; entry += *entry == ',') {
        size_t length = strcspn(entry, ",");
        bool is_good = length > 0 && length < sizeof out->items->entry && out->count < MAX_GPUS &&
                       (strspn(entry, "0123456789") == length || strncmp(entry, "GPU-", 4) == 0 ||
                        strncmp(entry, "MIG-", 4) == 0);
        for (size_t i = 0; i < out->count; i++)
            is_good &=
                strlen(out->items[i].entry) != length || memcmp(out->items[i].entry, entry, length) != 0;
        if (!is_good)
            return error_set(err, STATUS_INVALID,
                             "--gpus: expected up to %d different indices or UUIDs, with commas, found %s",
                             MAX_GPUS, format_quoted(list).string);
        memcpy(out->items[out->count++].entry, entry, length);
        entry += length;
    }
    return STATUS_OK;
}

/* A list is taken as it is: a command may have a use for GPUs that this build cannot drive. */
static enum status find_gpus(const char *list, struct gpus *out, struct error *err)
{
    if (list)
        return take_gpu_list(strcmp(list, "none") == 0 ? "" : list, out, err);
    if (gpus_might_exist() && gpus_discover(out, err) != STATUS_OK) {
        fprintf(stderr, "warning: this node offers no GPU: %s\n", err->message);
        out->count = 0;
    }
    return STATUS_OK;
}

/* Peers connect by address, since they may not know our name. */
static enum status find_host(const char *advertised, const struct contact *contact, char **out,
                             struct error *err)
{
    if (advertised && host_is_any(advertised))
        return error_set(err, STATUS_INVALID, "--advertise: %s is no address that others can reach",
                         advertised);
    if (advertised)
        return host_resolve(advertised, out, err) == STATUS_OK
                   ? STATUS_OK
                   : error_wrap(err, STATUS_INVALID, "--advertise");
    return contact_find_own_host(contact, out, err);
}

static enum status choose_isolation(const struct arguments *arguments, struct agent_settings *settings,
                                    struct error *err)
{
    enum { FIRST_UID = 60600 }; /* neither Debian nor systemd gives out the next few hundred */
    const char *const *values = arguments->values;
    bool isolates = geteuid() == 0 && !values[FLAG_NO_ISOLATION];
    if (values[FLAG_FIRST_UID] && !isolates)
        return error_set(err, STATUS_INVALID,
                         "--first-uid is for an agent that runs as root, and isolates owners");

    int64_t first = FIRST_UID;
    enum status status =
        argument_integer("--first-uid", values[FLAG_FIRST_UID], 1000, INT32_MAX / 2, &first, err);
    if (isolates)
        isolation_prepare();
    settings->first_uid = isolates ? (uid_t)first : 0;
    settings->cluster_file = cluster_file_choose(values[FLAG_CLUSTER]);
    return status;
}

static enum status run_node(const struct arguments *arguments, struct error *err)
{
    const char *const *values = arguments->values;
    char name[256] = "node", *host = NULL;
    gethostname(name, sizeof name - 1);
    struct agent_settings settings = {.name = values[FLAG_NAME] ? values[FLAG_NAME] : name,
                                      .cpus = machine_cores(),
                                      .memory = (int64_t)machine_ram()};

    enum status status = is_one_line(settings.name)
                             ? STATUS_OK
                             : error_set(err, STATUS_INVALID, "--name: expected one line of up to 255 bytes");
    if (status == STATUS_OK)
        status = argument_integer("--cpus", values[FLAG_CPUS], 0, 1 << 20, &settings.cpus, err);
    if (status == STATUS_OK && values[FLAG_MEMORY] &&
        !scalar_bytes(values[FLAG_MEMORY], &settings.memory, err))
        status = error_wrap(err, STATUS_INVALID, "--memory");
    if (status == STATUS_OK)
        status = choose_isolation(arguments, &settings, err);
    if (status == STATUS_OK)
        status = take_labels(&arguments->lists[FLAG_LABEL], &settings.labels, err);
    if (status == STATUS_OK)
        status = find_gpus(values[FLAG_GPUS], &settings.gpus, err);
    if (status == STATUS_OK)
        status = cluster_file_read(values[FLAG_CLUSTER], &settings.contact, err);
    if (status == STATUS_OK)
        status = find_host(values[FLAG_ADVERTISE], &settings.contact, &host, err);

    char *work = values[FLAG_WORK] ? path_absolute(values[FLAG_WORK]) : NULL;
    settings.host = host;
    settings.work = work;
    if (status == STATUS_OK)
        status = agent_serve(&settings, err);
    free(work);
    strings_free(&settings.labels);
    free(host);
    return status;
}

const struct command command_node = {
    .name = "node",
    .usage = "[--name NAME] [--cpus N] [--gpus LIST] [--memory SIZE] [--label K=V]... [--work DIR]",
    .summary = "offers this machine to a cluster",
    .details =
        "Runs the workers that the scheduler places here. At SIGTERM, training workers hand their shards over,\n"
        "and commands return their files, before it exits. As root, it runs each named owner's jobs as a Unix user of\n"
        "their own.",
    .flags = TAKES(NAME) | TAKES(CPUS) | TAKES(GPUS) | TAKES(MEMORY) | TAKES(LABEL) | TAKES(ADVERTISE) |
             TAKES(WORK) | TAKES(FIRST_UID) | TAKES(NO_ISOLATION) | TAKES(CLUSTER),
    .run = run_node,
};
