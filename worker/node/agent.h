/* The node agent's process: offers this machine to the scheduler, and owns the workers placed here. */
#pragma once

#include "base/string_list.h"
#include "rpc/transport/contact.h"
#include "worker/device/gpu.h"

struct agent_settings {
    struct contact contact;
    const char *name;
    const char *host; /* where other nodes' workers reach this one's */
    int64_t cpus;
    struct gpus gpus;
    struct strings labels;
    const char *work; /* NULL for a temporary one */
    bool is_private;  /* Serves one `troupe run`, so it transfers no files and has no work folder */
};

/* Serves until SIGTERM, and then until the workers have handed over. No descendant is alive when it returns.
 * STATUS_BROKEN means that it could not reach the scheduler.
 */
enum status agent_serve(const struct agent_settings *settings, struct error *err);
