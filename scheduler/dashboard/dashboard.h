/* Serves one read-only page, the JSON behind it, and /metrics. It is a client of the scheduler, on the same
 * machine, and reads jobs' journals straight from their folders. It has no token of its own: it asks with its
 * visitor's, so the scheduler decides what each may see. */
#pragma once

#include "rpc/transport/contact.h"

struct dashboard_settings {
    struct contact contact;
    int listener;
    const char *pem;    /* a certificate and its key; empty for plain HTTP */
    const char *folder; /* of the jobs' folders, or for a private cluster its one job's */
};

/* Serves until it is killed. */
enum status dashboard_serve(const struct dashboard_settings *settings, struct error *err);
