/* Serves one read-only page, the JSON behind it, and /metrics. It is a client of the scheduler, on the same
 * machine, and reads jobs' journals straight from their folders. */
#pragma once

#include "base/text.h"
#include "rpc/transport/contact.h"

struct dashboard_settings {
    struct contact contact;
    int listener;
    const char *pem;    /* a certificate and its key; empty for plain HTTP */
    const char *folder; /* of the jobs' folders, or for a private cluster its one job's */
};

/* Serves until it is killed. */
enum status dashboard_serve(const struct dashboard_settings *settings, struct error *err);

/* What the printed link carries. It opens the dashboard and nothing else, and does not reveal the cluster's
 * token. */
struct short_string dashboard_token(const struct contact *contact);
