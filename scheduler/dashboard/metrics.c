/* /metrics. Jobs have series of their own only while they run. */
#include "base/memory.h"
#include "rpc/proto/json.h"
#include "rpc/proto/message.h"
#include "scheduler/dashboard/views.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum family {
    NODES,
    UP,
    DOWN_SINCE,
    CPUS,
    FREE_CPUS,
    GPUS,
    FREE_GPUS,
    MEMORY,
    FREE_MEMORY,
    JOBS,
    WORKERS,
    RESTARTS,
    MOVES,
    RESIZES,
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
    [UP] = {"node_up", "gauge", "0 for a node that is down, and otherwise 1."},
    [DOWN_SINCE] = {"node_down_since_seconds", "gauge",
                    "When a node that is down was last heard, in Unix time."},
    [CPUS] = {"node_cpus", "gauge", "CPUs that a node offers."},
    [FREE_CPUS] = {"node_free_cpus", "gauge", "CPUs that no worker holds."},
    [GPUS] = {"node_gpus", "gauge", "GPUs that a node offers."},
    [FREE_GPUS] = {"node_free_gpus", "gauge", "GPUs that no worker holds."},
    [MEMORY] = {"node_memory_bytes", "gauge", "Memory that a node offers."},
    [FREE_MEMORY] = {"node_free_memory_bytes", "gauge", "Memory that no worker has reserved."},
    [JOBS] = {"jobs", "gauge", "Jobs that the scheduler remembers, by state."},
    [WORKERS] = {"job_workers", "gauge", "Workers that a job has."},
    [RESTARTS] = {"job_restarts_total", "counter", "Failures that a job has recovered from."},
    [MOVES] = {"job_moves_total", "counter", "Times that a command has started again on other nodes."},
    [RESIZES] = {"job_resizes_total", "counter", "Times that a command has started again with another size."},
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

static void add_count(struct page *page, enum family family, const char *state, int64_t count)
{
    struct text labels = {0};
    add_label(&labels, "state", state);
    add(page, family, &labels, (double)count);
    text_free(&labels);
}

static void add_node_counts(struct page *page, const struct replies *nodes)
{
    static const char *const states[] = {"up", "draining", "drained", "avoided", "silent", "down"};
    for (size_t state = 0; state < COUNT_OF(states); state++) {
        int64_t count = 0;
        for (size_t i = 0; i < nodes->count; i++)
            count += strcmp(((NodeInfo *)nodes->items[i])->state, states[state]) == 0;
        add_count(page, NODES, states[state], count);
    }
}

static void add_node(struct page *page, const NodeInfo *node)
{
    struct text labels = {0};
    add_label(&labels, "node", node->name);
    add(page, CPUS, &labels, (double)node->cpus);
    add(page, FREE_CPUS, &labels, (double)node->free_cpus);
    add(page, GPUS, &labels, (double)node->gpus);
    add(page, FREE_GPUS, &labels, node->free_gpu_share);
    add(page, MEMORY, &labels, (double)node->memory);
    add(page, FREE_MEMORY, &labels, (double)node->free_memory);
    add(page, UP, &labels, !node->down_case);
    if (node->down_case) {
        add_label(&labels, "reason", node->reason);
        add(page, DOWN_SINCE, &labels, node->down_since);
    }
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
    add(page, MOVES, &labels, (double)job->moves);
    add(page, RESIZES, &labels, (double)job->resizes);
    add(page, STUCK, &labels, (double)stuck);

    char *folder = views_folder(views, (uint32_t)strtoul(job->id, NULL, 10));
    if (strcmp(job->kind, "training") == 0)
        add_progress(page, &labels, folder);
    free(folder);
    text_free(&labels);
}

enum status view_metrics(struct views *views, struct text *out, struct error *err)
{
    struct replies nodes;
    JobList *all = NULL, *running = NULL;
    struct page page = {0};
    enum status status = client_ask(&views->client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, &nodes, err);
    if (status == STATUS_OK)
        status = views_list_jobs(views, NULL, 0, 0, &all, err);
    if (status == STATUS_OK)
        status = views_list_jobs(views, "running", UINT32_MAX, 0, &running, err);

    add_node_counts(&page, &nodes);
    for (size_t i = 0; i < nodes.count; i++)
        add_node(&page, nodes.items[i]);
    for (size_t i = 0; all && i < all->n_counts; i++)
        add_count(&page, JOBS, all->counts[i]->state, all->counts[i]->count);
    for (size_t i = 0; running && i < running->n_jobs; i++)
        add_job(&page, views, running->jobs[i]);

    for (size_t i = 0; i < FAMILY_COUNT; i++) {
        const char *name = families[i].name;
        text_printf(out, "# HELP troupe_%s %s\n# TYPE troupe_%s %s\n%s", name, families[i].help, name,
                    families[i].type, text_string(&page.lines[i]));
        text_free(&page.lines[i]);
    }
    replies_free(&nodes);
    message_free(all);
    message_free(running);
    return status;
}
