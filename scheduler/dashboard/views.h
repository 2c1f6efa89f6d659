/* What the dashboard's routes answer. Each appends a body. */
#pragma once

#include "rpc/client/client.h"
#include "scheduler/dashboard/curve.h"

enum { VIEWS_MAX_CURVES = 32 };

struct views {
    struct client client;
    const char *folder;

    struct watched {
        uint32_t job;
        int64_t asked; /* when, last */
        struct curve curve;
    } watched[VIEWS_MAX_CURVES];
};

/* The results of a job that the scheduler has just shown to this client. The caller frees it. */
char *views_folder(const struct views *views, uint32_t job);

/* The views that follow are for whoever has this token. STATUS_FAILED means that the scheduler refuses it. */
enum status views_admit(struct views *views, const char *token, struct error *err);

/* The jobs in that state; or with NULL those in any, and the count of each. The caller calls
 * message_free on *out, even after a failure. */
enum status views_list_jobs(struct views *views, const char *state, uint32_t max_live, uint32_t max_ended,
                            JobList **out, struct error *err);

enum status view_cluster(struct views *views, struct text *out, struct error *err);

/* These read jobs' folders. Each first asks the scheduler about the job, and fails if that does. A request
 * for too much is STATUS_INVALID. */

/* With the points of the `series` that are named. */
enum status view_job(struct views *views, uint32_t job, const struct strings *series, struct text *out,
                     struct error *err);

/* The end of it. */
enum status view_log(struct views *views, uint32_t job, uint32_t rank, struct text *out, struct error *err);

enum status view_differences(struct views *views, const uint32_t *jobs, size_t count, struct text *out,
                             struct error *err);

/* metrics.c: in Prometheus's text format. */
enum status view_metrics(struct views *views, struct text *out, struct error *err);
