/* `troupe-bench actors`: what actors cost, through the public API, measured as ray_actors.py measures Ray. It
 * starts a scheduler and a node of its own, on loopback. */
#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/process.h"

#include <troupe/cluster.h>

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
    CREATIONS = 5,
    WARM_UP = 500,
    SYNC_CALLS = 3000,
    ASYNC_CALLS = 10000,
    WINDOW = 1000,
    CROWD = 50,
    PATIENCE_MS = 60000
};

struct bench {
    troupe_cluster *cluster;
    char *plugin;
    bool has_failed;
};

static double seconds_since(int64_t start)
{
    return (double)(clock_nanoseconds() - start) / 1e9;
}

static void finish(struct bench *bench, troupe_future **futures, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        bench->has_failed =
            bench->has_failed || troupe_get(bench->cluster, futures[i], PATIENCE_MS, NULL, NULL) != TROUPE_OK;
        troupe_release(bench->cluster, futures[i]);
    }
}

/* Returns the last, once each has replied. */
static troupe_id spawn(struct bench *bench, size_t count)
{
    troupe_id actor = 0;
    troupe_future *futures[CROWD];
    for (size_t i = 0; i < count; i++) {
        bench->has_failed =
            bench->has_failed ||
            troupe_spawn(bench->cluster, &(troupe_actor_spec){.plugin = bench->plugin}, &actor) != TROUPE_OK;
        futures[i] = troupe_invoke(bench->cluster, actor, "bump", NULL, 0);
    }
    finish(bench, futures, count);
    return actor;
}

/* Returns the calls a second. */
static double call(struct bench *bench, troupe_id actor, size_t calls, size_t window)
{
    troupe_future *futures[WINDOW];
    int64_t start = clock_nanoseconds();
    for (size_t done = 0; done < calls; done += window) {
        for (size_t i = 0; i < window; i++)
            futures[i] = troupe_invoke(bench->cluster, actor, "bump", NULL, 0);
        finish(bench, futures, window);
    }
    return (double)calls / seconds_since(start);
}

static void read_proc(struct text *out, const char *format, long pid)
{
    char path[96];
    snprintf(path, sizeof path, format, pid, pid);
    file_read(path, 1 << 20, out, &(struct error){0});
}

/* Of a process and all that it started. */
static double pss_mib(long pid)
{
    struct text rollup = {0}, children = {0};
    read_proc(&rollup, "/proc/%ld/smaps_rollup", pid);
    read_proc(&children, "/proc/%ld/task/%ld/children", pid);
    const char *pss = strstr(text_string(&rollup), "Pss:");
    double total = pss ? strtod(pss + strlen("Pss:"), NULL) / 1024 : 0;
    char *next = (char *)text_string(&children);
    for (long child; (child = strtol(next, &next, 10)) > 0;)
        total += pss_mib(child);
    text_free(&children);
    text_free(&rollup);
    return total;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static enum status measure(struct bench *bench, struct error *err)
{
    troupe_id actor = spawn(bench, 1); /* which also waits for the node */
    double creations[CREATIONS];
    for (size_t i = 0; i < CREATIONS; i++) {
        int64_t start = clock_nanoseconds();
        spawn(bench, 1);
        creations[i] = seconds_since(start);
    }
    qsort(creations, CREATIONS, sizeof *creations, ascending);

    call(bench, actor, WARM_UP, WARM_UP);
    double one_at_a_time = call(bench, actor, SYNC_CALLS, 1),
           pipelined = call(bench, actor, ASYNC_CALLS, WINDOW);
    double before = pss_mib(getpid());
    int64_t start = clock_nanoseconds();
    spawn(bench, CROWD);
    double crowd_seconds = seconds_since(start);
    if (bench->has_failed)
        return error_set(err, STATUS_FAILED, "%s", troupe_error(bench->cluster));

    printf("{\"sync_calls_per_s\": %.0f, \"async_calls_per_s\": %.0f, \"create_to_reply_s\": %.4f, "
           "\"many\": {\"actors\": %d, \"start_s\": %.3f, \"added\": {\"pss_mb\": %.0f}}}\n",
           one_at_a_time, pipelined, creations[CREATIONS / 2], CROWD, crowd_seconds,
           pss_mib(getpid()) - before);
    return STATUS_OK;
}

static enum status start(const char *const *arguments, struct error *err)
{
    int nothing = open("/dev/null", O_WRONLY | O_CLOEXEC);
    struct launch launch = {arguments, (const char *const[]){NULL}, .output = nothing, .errors = nothing,
                            .orphan_signal = SIGKILL};
    enum status status = process_launch(&launch, &(pid_t){0}, err);
    close(nothing);
    return status;
}

static enum status run_in(const char *folder, struct error *err)
{
    char *troupe = path_installed("bin/troupe"), *file = path_join(folder, "cluster.yaml"),
         *work = path_join(folder, "work");
    struct bench bench = {.plugin = path_installed("examples/counter.so")};
    enum status status = start((const char *const[]){troupe, "scheduler", "--state", folder, NULL}, err);
    for (int64_t deadline = clock_milliseconds() + PATIENCE_MS;
         status == STATUS_OK && !path_exists(file) && clock_milliseconds() < deadline;)
        usleep(1000);
    if (status == STATUS_OK)
        status = start(
            (const char *const[]){troupe, "node", "--cluster", file, "--gpus", "none", "--work", work, NULL},
            err);
    if (status == STATUS_OK) {
        bench.cluster = troupe_connect(file, err->message, sizeof err->message);
        status = bench.cluster ? measure(&bench, err) : STATUS_FAILED;
    }

    if (bench.cluster)
        troupe_disconnect(bench.cluster);
    process_kill_descendants();
    free(bench.plugin);
    free(work);
    free(file);
    free(troupe);
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 2 || strcmp(argv[1], "actors") != 0) {
        fputs("usage: troupe-bench actors\n", stderr);
        return 2;
    }

    struct error err;
    char *folder = path_join(getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp", "troupe-bench-XXXXXX");
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    enum status status =
        mkdtemp(folder) ? run_in(folder, &err) : error_set_errno(&err, STATUS_FAILED, "create %s", folder);
    if (status != STATUS_OK)
        fprintf(stderr, "troupe-bench: %s\n", err.message);
    path_remove(folder);
    free(folder);
    return status != STATUS_OK;
}
