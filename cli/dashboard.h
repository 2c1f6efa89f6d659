/* --dashboard: a process beside the scheduler, so that no browser can slow or crash that. */
#pragma once

#include "base/network.h"
#include "scheduler/storage/identity.h"

#include <sys/types.h>

/* A zeroed one is not wanted, and each of these calls then does nothing. */
struct dashboard_process {
    char *origin; /* as https://host:port */
    struct listener listener;
    pid_t pid;
};

/* `address` is the flag's value, or NULL. `advertised`, which may be NULL, stands for 0.0.0.0 in the link. */
enum status dashboard_listen(struct dashboard_process *dashboard, const char *address, const char *advertised,
                             struct error *err);

/* Prints the link. With no `credentials` it makes its own. `folder` is as in struct dashboard_settings. */
enum status dashboard_start(struct dashboard_process *dashboard, const struct contact *contact,
                            const struct credentials *credentials, const char *folder, struct error *err);

void dashboard_stop(struct dashboard_process *dashboard);
