/* The node agent's process: offers this machine to the scheduler, and owns the actors placed here. */
#pragma once

#include "base/error.h"
#include "rpc/transport/contact.h"
#include "worker/device/gpu.h"

#include <stdint.h>

struct agent_settings {
    struct contact contact;
    const char *name;
    const char *host; /* where other nodes' workers reach this one's */
    int64_t cpus;
    struct gpus gpus;
};

/* Serves until SIGTERM or until the scheduler is gone. No descendant is alive when it returns. */
enum status agent_serve(const struct agent_settings *settings, struct error *err);
