/* /metrics. Jobs have series of their own only while they run. */
#include "base/memory.h"
#include "rpc/proto/json.h"
#include "scheduler/dashboard/views.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum family {
    NODES,
    CPUS,
    FREE_CPUS,
    GPUS,
    FREE_GPUS,
    JOBS,
    WORKERS,
    RESTARTS,
    STEP,
    LOSS,
    RATE,
    STUCK,
    PHASES,
    FAMILY_COUNT
};

static const struct {
    const char *name, *type, *help;
} families[FAMILY_COUNT] = {
    [NODES] = {"nodes", "gauge", "Nodes, by state."},
    [CPUS] = {"node_cpus", "gauge", "CPUs that a node offers."},
    [FREE_CPUS] = {"node_free_cpus", "gauge", "CPUs that no worker holds."},
    [GPUS] = {"node_gpus", "gauge", "GPUs that a node offers."},
    [FREE_GPUS] = {"node_free_gpus", "gauge", "GPUs that no worker holds."},
    [JOBS] = {"jobs", "gauge", "Jobs that the scheduler remembers, by state."},
    [WORKERS] = {"job_workers", "gauge", "Workers that a job has."},
    [RESTARTS] = {"job_restarts_total", "counter", "Failures that a job has recovered from."},
    [STEP] = {"job_step", "gauge", "The latest step."},
    [LOSS] = {"job_loss", "gauge", "The loss of the latest step."},
    [RATE] = {"job_samples_per_second", "gauge", "Throughput, over the latest steps; 0 once they stop."},
    [STUCK] = {"job_stuck_workers", "gauge", "Workers that have been in one phase for too long."},
    [PHASES] = {"worker_phase_seconds_total", "counter",
                "Time that a worker has spent in a phase, since the last regroup."},
};

/* A family's lines must stand together. */
struct page {
    struct text lines[FAMILY_COUNT];
};

static void add_label(struct text *labels, const char *name, const char *value)
{
    char *valid = string_valid_utf8(value); /* or Prometheus refuses the whole page */
    text_printf(labels, "%s%s=\"", labels->length ? "," : "", name);
    for (const char *c = valid; *c; c++)
        text_printf(labels, "%s%c", strchr("\\\"\n", *c) ? "\\" : "", *c == '\n' ? 'n' : *c);
    text_printf(labels, "\"");
    free(valid);
}

static void add(struct page *page, enum family family, const struct text *labels, double value)
{
    text_printf(&page->lines[family], "troupe_%s{%s} %s\n", families[family].name, text_string(labels),
                isfinite(value) ? format_number(value).string : "NaN");
}

/* `offset` is that of the state in each message. */
static void add_counts(struct page *page, enum family family, const char *const *states,
                       const struct replies *all, size_t offset)
{
    for (; *states; states++) {
        struct text labels = {0};
        size_t count = 0;
        for (size_t i = 0; i < all->count; i++)
            count += strcmp(*(char **)((char *)all->items[i] + offset), *states) == 0;
        add_label(&labels, "state", *states);
        add(page, family, &labels, (double)count);
        text_free(&labels);
    }
}

static void add_node(struct page *page, const NodeInfo *node)
{
    struct text labels = {0};
    add_label(&labels, "node", node->name);
    add(page, CPUS, &labels, (double)node->cpus);
    add(page, FREE_CPUS, &labels, (double)node->free_cpus);
    add(page, GPUS, &labels, (double)node->gpus);
    add(page, FREE_GPUS, &labels, (double)node->free_gpus);
    text_free(&labels);
}

static void add_phases(struct page *page, const JobInfo *job, const WorkerInfo *worker)
{
    for (size_t i = 0; i < worker->n_phases; i++) {
        struct text labels = {0};
        add_label(&labels, "id", job->id);
        text_printf(&labels, ",rank=\"%" PRId64 "\"", worker->rank);
        add_label(&labels, "phase", worker->phases[i]->name);
        add(page, PHASES, &labels, worker->phases[i]->seconds);
        text_free(&labels);
    }
}

static void add_progress(struct page *page, const struct text *labels, const char *folder)
{
    struct curve curve = {0};
    curve_read_end(&curve, folder);
    if (curve.step > 0) {
        add(page, STEP, labels, (double)curve.step);
        add(page, LOSS, labels, curve_loss(&curve));
        add(page, RATE, labels, curve_rate(&curve));
    }
    curve_free(&curve);
}

/* The label is `id`, since Prometheus keeps `job` for itself. */
static void add_job(struct page *page, const struct views *views, const JobInfo *job)
{
    struct text labels = {0};
    add_label(&labels, "id", job->id);
    add_label(&labels, "name", job->name);
    size_t stuck = 0;
    for (size_t i = 0; i < job->n_workers; i++) {
        stuck += job->workers[i]->trouble_case != 0;
        if (strcmp(job->workers[i]->state, "running") == 0) /* one that is not may share its rank */
            add_phases(page, job, job->workers[i]);
    }
    add(page, WORKERS, &labels, (double)job->n_workers);
    add(page, RESTARTS, &labels, (double)job->restarts);
    add(page, STUCK, &labels, (double)stuck);

    char *folder = views_folder(views, (uint32_t)strtoul(job->id, NULL, 10));
    if (strcmp(job->kind, "training") == 0)
        add_progress(page, &labels, folder);
    free(folder);
    text_free(&labels);
}

enum status view_metrics(struct views *views, struct text *out, struct error *err)
{
    static const char *const node_states[] = {"up", "draining", "drained", "avoided", "silent", NULL};
    static const char *const job_states[] = {"queued", "running", "succeeded", "failed", "cancelled", NULL};
    struct replies nodes, jobs;
    struct page page = {0};
    enum status status = views_list(views, &nodes, &jobs, err);

    add_counts(&page, NODES, node_states, &nodes, offsetof(NodeInfo, state));
    add_counts(&page, JOBS, job_states, &jobs, offsetof(JobInfo, state));
    for (size_t i = 0; i < nodes.count; i++)
        add_node(&page, nodes.items[i]);
    for (size_t i = 0; i < jobs.count; i++)
        if (strcmp(((JobInfo *)jobs.items[i])->state, "running") == 0)
            add_job(&page, views, jobs.items[i]);

    for (size_t i = 0; i < FAMILY_COUNT; i++) {
        const char *name = families[i].name;
        text_printf(out, "# HELP troupe_%s %s\n# TYPE troupe_%s %s\n%s", name, families[i].help, name,
                    families[i].type, text_string(&page.lines[i]));
        text_free(&page.lines[i]);
    }
    replies_free(&nodes);
    replies_free(&jobs);
    return status;
}
