#include "cli/dashboard.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"
#include "cli/command.h"
#include "scheduler/dashboard/dashboard.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PEM_VARIABLE "TROUPE_DASHBOARD_PEM"

enum status dashboard_listen(struct dashboard_process *dashboard, const char *address, const char *advertised,
                             struct error *err)
{
    if (!address)
        return STATUS_OK;
    char *host = NULL;
    int port;
    enum status status = address_split(address, &host, &port, err);
    if (status == STATUS_OK)
        status = listener_open(host, port, &dashboard->listener, err);
    if (status == STATUS_OK) {
        struct contact place;
        char *outward = host_outward();
        contact_set_address(&place,
                            !host_is_any(host) ? host
                            : advertised       ? advertised
                                               : outward,
                            dashboard->listener.port);
        dashboard->origin =
            string_format("%s://%s", dashboard->listener.is_loopback ? "http" : "https", place.address);
        free(outward);
    }
    free(host);
    return status == STATUS_OK ? status : error_wrap(err, status, "--dashboard");
}

static enum status launch(struct dashboard_process *dashboard, const struct contact *contact,
                          const struct credentials *credentials, const char *folder, struct error *err)
{
    struct contact tokenless = *contact; /* it asks with each visitor's token */
    snprintf(tokenless.token, sizeof tokenless.token, "none");
    char *program = path_of_program(), *variable = contact_export(&tokenless);
    char *pem = dashboard->listener.is_loopback
                    ? string_copy(PEM_VARIABLE "=")
                    : string_format(PEM_VARIABLE "=%s%s", credentials->certificate, credentials->key);
    struct launch child = {
        .arguments = (const char *const[]){program, command_dashboard.name, "--", folder, NULL},
        .environment = (const char *const[]){variable, pem, NULL},
        .output = STDERR_FILENO,
        .errors = STDERR_FILENO,
        .extra = dashboard->listener.fd,
        .orphan_signal = SIGKILL,
        .is_external = true,
    };
    enum status status = process_launch(&child, &dashboard->pid, err);
    close(dashboard->listener.fd);
    free(pem);
    free(variable);
    free(program);
    return status;
}

enum status dashboard_start(struct dashboard_process *dashboard, const struct contact *contact,
                            const struct credentials *credentials, const char *folder, struct error *err)
{
    if (!dashboard->origin)
        return STATUS_OK;
    struct credentials own = {0};
    enum status status = credentials ? STATUS_OK : credentials_create(&own, err);
    if (status == STATUS_OK)
        status = launch(dashboard, contact, credentials ? credentials : &own, folder, err);
    if (status == STATUS_OK)
        fprintf(stderr, "the dashboard is at %s/?token=%s\n", dashboard->origin,
                token_of_viewer(contact->token).string);
    return status;
}

void dashboard_stop(struct dashboard_process *dashboard)
{
    if (dashboard->pid > 0 && kill(dashboard->pid, SIGKILL) == 0) /* it has no state to save */
        waitpid(dashboard->pid, NULL, 0);
    free(dashboard->origin);
    *dashboard = (struct dashboard_process){0};
}

static enum status run_dashboard(const struct arguments *arguments, struct error *err)
{
    const char *pem = getenv(PEM_VARIABLE);
    struct dashboard_settings settings = {
        .listener = PROCESS_EXTRA_FD, .pem = pem ? pem : "", .folder = arguments->operands[0]};
    enum status status = contact_import(&settings.contact, err);
    return status == STATUS_OK ? dashboard_serve(&settings, err) : status;
}

const struct command command_dashboard = {.name = "_dashboard",
                                          .usage = "FOLDER",
                                          .details = INTERNAL_DETAILS,
                                          .operand_count = 1,
                                          .run = run_dashboard};
