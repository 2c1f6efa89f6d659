/* The node agent's process: offers this machine to the scheduler, and owns the workers placed here. */
#pragma once

#include "base/string_list.h"
#include "rpc/transport/contact.h"
#include "worker/device/gpu.h"

#include <sys/types.h>

struct agent_settings {
    struct contact contact;
    const char *name;
    const char *host; /* where other nodes' workers reach this one's */
    int64_t cpus, memory;
    struct gpus gpus;
    struct strings labels;
    const char *work; /* NULL for a temporary one */
    bool is_private;  /* Serves one `troupe run`, so it transfers no files and has no work folder */

    /* Unless the first is 0, each named owner's jobs run as a Unix user of their own: see isolation.h. */
    uid_t first_uid;
    const char *cluster_file; /* which those users must not be able to read */
};

/* Serves until SIGTERM, and then until the workers have handed over. No descendant is alive when it returns.
 * STATUS_BROKEN means that it could not reach the scheduler.
 */
enum status agent_serve(const struct agent_settings *settings, struct error *err);
