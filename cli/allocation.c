#include "cli/allocation.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/network.h"
#include "base/signals.h"
#include "cli/local.h"
#include "rpc/client/cluster_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ARRIVALS "+([0-9])"
#define USES_GPUS "gpus"
#define SHARED_DISK_ADVICE \
    "every task must run the same `troupe run`, with its results on a disk that the nodes share"

enum {
    ARRIVAL_MS = 120000,
    TOUCH_MS = 5000,
    SILENCE_MS = 90000, /* NFS may show a file's old date for a minute */
    JOIN_MS = 30000,
    MAX_PAUSE_MS = 1000,
    MAX_ADDRESS_BYTES = 256,
};

/* A file server may have every node of a large job asking. */
static void pause_since(int64_t began)
{
    int64_t pause = 10 + (clock_milliseconds() - began) / 8;
    poll(NULL, 0, pause < MAX_PAUSE_MS ? (int)pause : MAX_PAUSE_MS);
}

/* By a listing, since NFS remembers for a minute that a name was not found. */
static bool has(const char *folder, const char *name)
{
    return folder_count(folder, name) > 0;
}

static enum status write_note(const char *folder, const char *name, const char *note, struct error *err)
{
    char *path = path_join(folder, name);
    struct text contents = {0};
    text_printf(&contents, "%s", note);
    enum status status = file_replace_private(path, &contents, err);
    text_free(&contents);
    free(path);
    return status;
}

static struct short_string name_of_task(int64_t task)
{
    struct short_string name;
    snprintf(name.string, sizeof name.string, "%" PRId64, task);
    return name;
}

static enum status arrive(const struct slurm *slurm, const char *out, struct allocation *allocation,
                          struct error *err)
{
    allocation->folder = string_format("%s/.slurm-%s-%" PRId64 "-%s-%016" PRIx64, out ? out : LOCAL_RUNS,
                                       slurm->job, slurm->restarts, slurm->step, slurm->arguments);
    allocation->cluster_file = path_join(allocation->folder, CLUSTER_FILE_NAME);
    char *host = host_toward(slurm->launch_host);
    enum status status = out ? folder_create_private(out, err) : folder_create(LOCAL_RUNS, err);
    if (status == STATUS_OK)
        status = folder_make_private(allocation->folder, err);
    if (status == STATUS_OK && !host)
        status = error_set(err, STATUS_FAILED, "node %s has no route to srun, at %s", slurm->node,
                           slurm->launch_host);
    if (status == STATUS_OK)
        status = write_note(allocation->folder, name_of_task(slurm->task).string, host, err);
    free(host);
    return status;
}

/* The other tasks */

static time_t date_of_task_0(const char *folder)
{
    char *path = path_join(folder, name_of_task(0).string);
    struct stat info;
    time_t date = stat(path, &info) == 0 ? info.st_mtime : 0;
    free(path);
    return date;
}

/* Leaves *is_there false if the run is over. Task 0 first checks the job, which reads all of its data. */
static enum status await_scheduler(const struct slurm *slurm, const char *folder, bool *is_there,
                                   struct error *err)
{
    time_t latest = 0;
    for (int64_t began = clock_milliseconds(), heard_at = began;; pause_since(began)) {
        *is_there = has(folder, CLUSTER_FILE_NAME);
        if (*is_there || !has(folder, name_of_task(slurm->task).string))
            return STATUS_OK;

        int64_t now = clock_milliseconds();
        time_t date = date_of_task_0(folder);
        heard_at = date != latest ? now : heard_at;
        latest = date;
        if (!date && now - heard_at > ARRIVAL_MS)
            return error_set(err, STATUS_FAILED, "task 0 has not come to %s; " SHARED_DISK_ADVICE, folder);
        if (date && now - heard_at > SILENCE_MS)
            return error_set(err, STATUS_FAILED, "task 0 was lost before it had started the scheduler");
    }
}

/* With --no-kill, Slurm may keep a job that has lost the node of its batch script until its time limit. So a
 * node that loses the scheduler has the job requeued. If it is itself cut off, it will not reach Slurm
 * either. */
enum status allocation_serve(const struct slurm *slurm, const char *out, struct error *err)
{
    struct allocation allocation = {0};
    struct contact contact;
    bool has_scheduler = false;
    enum status status = arrive(slurm, out, &allocation, err);
    if (status == STATUS_OK)
        status = await_scheduler(slurm, allocation.folder, &has_scheduler, err);
    if (status == STATUS_OK && has_scheduler)
        status = cluster_file_read(allocation.cluster_file, &contact, err);
    if (status == STATUS_OK && has_scheduler)
        status = local_serve_node(
            &contact, (struct local_node){slurm->node, slurm->cpus, has(allocation.folder, USES_GPUS)}, err);

    char *arrival = path_join(allocation.folder, name_of_task(slurm->task).string);
    if (has_scheduler && unlink(arrival) != 0)
        status = STATUS_OK; /* the run was over, and task 0 has said how */
    else if (status == STATUS_BROKEN)
        slurm_requeue(slurm, "the run has lost its scheduler");
    free(arrival);
    free(allocation.cluster_file);
    free(allocation.folder);
    return status == STATUS_OK ? status : error_wrap(err, status, "node %s", slurm->node);
}

/* Task 0 */

/* srun may seem to be on loopback to the node that it runs on, so that node's address says nothing. */
static char *choose_host(const char *folder, const struct strings *arrivals)
{
    char *host = NULL;
    for (size_t i = 0; i < arrivals->count && (!host || host_is_loopback(host)); i++) {
        char *path = path_join(folder, arrivals->items[i]);
        struct text address = {0};
        if (file_read(path, MAX_ADDRESS_BYTES, &address, &(struct error){0}) == STATUS_OK) {
            free(host);
            host = host_toward(text_string(&address));
        }
        text_free(&address);
        free(path);
    }
    return host;
}

static void *touch_until_removed(void *path)
{
    while (utimensat(AT_FDCWD, path, NULL, 0) == 0 || errno != ENOENT)
        poll(NULL, 0, TOUCH_MS);
    free(path);
    return NULL;
}

static enum status show_life(const char *folder, struct error *err)
{
    char *path = path_join(folder, name_of_task(0).string);
    pthread_t thread;
    sigset_t mask = signals_block_asynchronous();
    errno = pthread_create(&thread, NULL, touch_until_removed, path);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    if (errno != 0) {
        free(path);
        return error_set_errno(err, STATUS_FAILED, "start a thread");
    }
    pthread_detach(thread);
    return STATUS_OK;
}

static void remove_earlier_folders(const struct slurm *slurm, const char *out)
{
    char *glob = string_format(".slurm-%s-!(%" PRId64 "-*)", slurm->job, slurm->restarts);
    folder_remove_matching(out ? out : LOCAL_RUNS, glob);
    free(glob);
}

enum status allocation_open(const struct slurm *slurm, const char *out, struct allocation *allocation,
                            struct error *err)
{
    remove_earlier_folders(slurm, out);
    enum status status = arrive(slurm, out, allocation, err);
    if (status == STATUS_OK)
        status = show_life(allocation->folder, err);
    if (status != STATUS_OK)
        return status;

    for (int64_t began = clock_milliseconds();
         folder_count(allocation->folder, ARRIVALS) < (size_t)slurm->tasks &&
         clock_milliseconds() - began < ARRIVAL_MS;)
        pause_since(began);

    struct strings arrivals = {0};
    folder_list(allocation->folder, ARRIVALS, &arrivals);
    allocation->nodes = arrivals.count;
    allocation->host = choose_host(allocation->folder, &arrivals);
    strings_free(&arrivals);
    if (allocation->nodes < 2)
        return error_set(err, STATUS_FAILED, "no other task has come to %s; " SHARED_DISK_ADVICE,
                         allocation->folder);
    return allocation->host
               ? STATUS_OK
               : error_set(err, STATUS_FAILED, "node %s has no route to the others", slurm->node);
}

enum status allocation_describe(const struct allocation *allocation, const JobSpec *job, struct error *err)
{
    return job->resources->gpus > 0 ? write_note(allocation->folder, USES_GPUS, "", err) : STATUS_OK;
}

struct census {
    size_t nodes;
    int64_t cpus, gpus;
};

static enum status take_census(struct client *client, struct census *out, struct error *err)
{
    struct replies nodes;
    enum status status = client_ask(client, "Nodes", &(JobQuery)JOB_QUERY__INIT, 0, &nodes, err);
    *out = (struct census){0};
    for (size_t i = 0; i < nodes.count; i++) {
        const NodeInfo *node = nodes.items[i];
        if (strcmp(node->state, "up") != 0 && strcmp(node->state, "avoided") != 0)
            continue;
        out->nodes++;
        out->cpus += node->cpus;
        out->gpus += node->gpus;
    }
    replies_free(&nodes);
    return status;
}

static enum status check_room(const JobSpec *job, int64_t each, int64_t total, const char *what,
                              const char *option, struct error *err)
{
    if (job->workers->min * each <= total)
        return STATUS_OK;
    return error_set(err, STATUS_INVALID,
                     "%" PRId64 " workers need %" PRId64 " %s, and the nodes have %" PRId64
                     " in all for this job; ask Slurm for more with %s",
                     job->workers->min, job->workers->min * each, what, total, option);
}

enum status allocation_await_nodes(struct allocation *allocation, struct client *client, const JobSpec *job,
                                   struct error *err)
{
    enum { ASK_EVERY_MS = 20 };
    struct census census;
    enum status status;
    int64_t deadline = clock_milliseconds() + JOIN_MS;
    while ((status = take_census(client, &census, err)) == STATUS_OK && census.nodes < allocation->nodes &&
           clock_milliseconds() < deadline)
        loop_await_flag(client->loop, &client->is_abandoned, clock_milliseconds() + ASK_EVERY_MS);

    allocation->nodes = census.nodes;
    if (status == STATUS_OK)
        status = check_room(job, job->resources->cpus, census.cpus, "CPUs", "--cpus-per-task", err);
    if (status == STATUS_OK) /* for fractions of a GPU, the scheduler says what is lacking */
        status = check_room(job, (int64_t)job->resources->gpus, census.gpus, "GPUs", "--gpus-per-node", err);
    return status;
}

bool allocation_has_lost_node(const struct allocation *allocation, struct client *client)
{
    struct census census;
    return allocation->folder && client->loop &&
           take_census(client, &census, &(struct error){0}) == STATUS_OK && census.nodes < allocation->nodes;
}

void allocation_close(struct allocation *allocation)
{
    if (allocation->folder)
        path_remove(allocation->folder);
    free(allocation->host);
    free(allocation->cluster_file);
    free(allocation->folder);
    *allocation = (struct allocation){0};
}
