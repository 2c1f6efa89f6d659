/* The scheduler's process: places jobs on nodes, brings their workers together, and keeps their results. */
#pragma once

#include "base/error.h"
#include "rpc/transport/contact.h"

struct scheduler_settings {
    struct contact contact;
    const char *results; /* the folder for its job */
    int ready_fd;        /* closed once it listens */
};

/* Serves until SIGTERM, which cancels whatever has not ended. */
enum status scheduler_serve(const struct scheduler_settings *settings, struct error *err);
