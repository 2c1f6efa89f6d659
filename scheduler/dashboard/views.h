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

/* A job's results. The caller frees it. */
char *views_folder(const struct views *views, uint32_t job);

/* Sets both lists, which the caller frees even after a failure. */
enum status views_list(struct views *views, struct replies *nodes, struct replies *jobs, struct error *err);

enum status view_cluster(struct views *views, struct text *out, struct error *err);
enum status view_job(struct views *views, uint32_t job, struct text *out, struct error *err);
void view_log(const struct views *views, uint32_t job, uint32_t rank, struct text *out); /* its end */

/* metrics.c: in Prometheus's text format. */
enum status view_metrics(struct views *views, struct text *out, struct error *err);
