/* The scheduler's part, as rpc/proto/executor.proto describes it, and no more. */
#include "tests/engine/job.h"

#include "base/folder.h"
#include "base/path.h"
#include "rpc/job/manifest.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "tests/engine/fake_actor.h"

#include <assert.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SILENCE_MS = 60000, NO_SPINNING = 1000 /* threads on the node */ };
enum { CALL_LISTEN, CALL_TRAIN, CALL_COUNT };

struct worker {
    pid_t pid;
    int socket; /* -1 once it has gone, or is being stopped */
    bool is_leaving, is_training;
    Endpoint *endpoint; /* once it has listened for the latest generation */
};

struct scheduler {
    const struct job *job;
    struct job_report *report;
    char *folder;
    struct worker workers[JOB_MAX_WORKERS];
    size_t worker_count;

    uint64_t generation, formed;
    StopRequest stop;
    struct worker *members[JOB_MAX_WORKERS]; /* by rank */
    size_t member_count, world_size;
    bool is_finishing;

    CheckpointPart *draft; /* the files so far of the checkpoint that is being written */
    size_t parts;
};

/* Workers */

static void run_worker(const struct scheduler *scheduler, size_t index, int socket)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < index; i++)
        close(scheduler->workers[i].socket);

    struct job_report *report = scheduler->report;
    struct actor *actor = fake_actor_open(socket);
    faults_arm(scheduler->job, index, actor, report);
    report->has_finished[index] =
        own_loop_train(&scheduler->job->settings, actor, &report->outcomes[index]) == STATUS_OK;
    fake_actor_close(actor);
    exit(EXIT_SUCCESS);
}

static void start_worker(struct scheduler *scheduler)
{
    int sockets[2];
    assert(scheduler->worker_count < JOB_MAX_WORKERS);
    fflush(NULL);
    pid_t pid = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0 ? fork() : -1;
    if (pid < 0)
        abort();

    close(sockets[pid == 0 ? 0 : 1]);
    if (pid == 0)
        run_worker(scheduler, scheduler->worker_count, sockets[1]);
    scheduler->workers[scheduler->worker_count++] = (struct worker){pid, .socket = sockets[0]};
}

static void stop_worker(struct worker *worker)
{
    if (worker->socket >= 0)
        close(worker->socket);
    worker->socket = -1;
    worker->is_training = false;
}

static void call(const struct scheduler *scheduler, const struct worker *worker, int which,
                 const void *argument)
{
    struct text packed = {0};
    message_pack(argument, &packed);
    ActorCall call = ACTOR_CALL__INIT;
    call.id = scheduler->generation * CALL_COUNT + (uint64_t)which;
    call.method = which == CALL_LISTEN ? "listen" : "train";
    call.argument = message_bytes(&packed);

    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_CALL;
    order.call = &call;
    packet_send(worker->socket, &order);
    text_free(&packed);
}

/* Generations */

/* `field` is the request's `paused` or `aborted`. */
static void end_generation(struct scheduler *scheduler, uint64_t *field)
{
    struct text packed = {0};
    *field = scheduler->generation;
    message_pack(&scheduler->stop, &packed);
    ActorOrder order = ACTOR_ORDER__INIT;
    order.kind_case = ACTOR_ORDER__KIND_INTERRUPT;
    order.interrupt = message_bytes(&packed);
    for (size_t rank = 0; rank < scheduler->member_count; rank++)
        packet_send(scheduler->members[rank]->socket, &order);
    text_free(&packed);
}

static void add_members(struct scheduler *scheduler, bool are_leaving)
{
    for (struct worker *worker = scheduler->workers; worker < scheduler->workers + scheduler->worker_count;
         worker++)
        if (worker->socket >= 0 && worker->is_leaving == are_leaving)
            scheduler->members[scheduler->member_count++] = worker;
}

static void begin_generation(struct scheduler *scheduler)
{
    scheduler->generation++;
    scheduler->member_count = 0;
    add_members(scheduler, false);
    scheduler->world_size = scheduler->member_count;
    add_members(scheduler, true);

    RankAssignment assignment = RANK_ASSIGNMENT__INIT;
    assignment.generation = scheduler->generation;
    assignment.nodes = (uint32_t[JOB_MAX_WORKERS]){0};
    assignment.n_nodes = scheduler->world_size;
    assignment.leavers = (uint32_t)(scheduler->member_count - scheduler->world_size);
    assignment.node_threads = NO_SPINNING;
    assignment.backend = assignment.host_backend = (char *)scheduler->job->backend;
    assignment.host = "127.0.0.1";
    for (; assignment.rank < scheduler->member_count; assignment.rank++) {
        struct worker *worker = scheduler->members[assignment.rank];
        message_free(worker->endpoint);
        worker->endpoint = NULL;
        call(scheduler, worker, CALL_LISTEN, &assignment);
    }
}

static void train_if_all_have_listened(struct scheduler *scheduler)
{
    Endpoint *endpoints[JOB_MAX_WORKERS];
    for (size_t rank = 0; rank < scheduler->member_count; rank++)
        if (!(endpoints[rank] = scheduler->members[rank]->endpoint))
            return;

    Members members = MEMBERS__INIT;
    members.endpoints = endpoints;
    members.n_endpoints = scheduler->member_count;
    members.folder = scheduler->folder;
    members.checkpoints = output_list_checkpoints(scheduler->folder, &members.n_checkpoints);
    for (size_t rank = 0; rank < scheduler->member_count; rank++) {
        scheduler->members[rank]->is_training = true;
        call(scheduler, scheduler->members[rank], CALL_TRAIN, &members);
    }
    free(members.checkpoints);
}

static void recover(struct scheduler *scheduler)
{
    end_generation(scheduler, &scheduler->stop.aborted);
    if (!scheduler->is_finishing)
        begin_generation(scheduler);
}

/* What workers say */

static void take_reply(struct scheduler *scheduler, struct worker *worker, const ActorReply *reply)
{
    bool is_current = reply->id / CALL_COUNT == scheduler->generation;
    if (reply->status != STATUS_OK && reply->status != STATUS_BROKEN && reply->status != STATUS_INTERRUPTED) {
        snprintf(scheduler->report->error, sizeof scheduler->report->error, "%s", reply->error);
    } else if (reply->id % CALL_COUNT == CALL_TRAIN) {
        worker->is_training = false;
        scheduler->is_finishing |= reply->status == STATUS_OK;
        if (reply->status == STATUS_BROKEN && is_current && !worker->is_leaving)
            recover(scheduler);
    } else if (is_current && reply->status == STATUS_OK) {
        worker->endpoint = message_unpack(&endpoint__descriptor, reply->result);
        train_if_all_have_listened(scheduler);
    }
}

static void take_group_ready(struct scheduler *scheduler, const GroupReady *ready)
{
    if (ready->is_restored && scheduler->formed > 0) {
        scheduler->report->rollbacks++;
        scheduler->report->rolled_back_to = ready->step;
    }
    scheduler->formed = ready->generation;
    if (ready->generation != scheduler->generation)
        return;

    scheduler->report->world_size = scheduler->world_size;
    while (scheduler->member_count > scheduler->world_size)
        stop_worker(scheduler->members[--scheduler->member_count]);
}

static void commit_checkpoint(struct scheduler *scheduler)
{
    const CheckpointPart *whole = scheduler->draft;
    char *draft = output_checkpoint_draft(scheduler->folder, whole->step, whole->generation);
    char *path = output_checkpoint(scheduler->folder, whole->step);
    struct error err;
    if (manifest_write(draft, whole, &err) == STATUS_OK && rename(draft, path) == 0)
        scheduler->report->checkpoint = whole->step;
    free(path);
    free(draft);
}

/* It puts together only the first checkpoint, which is all that the tests roll back to. */
static void take_checkpoint_part(struct scheduler *scheduler, const CheckpointPart *part)
{
    CheckpointPart *draft = scheduler->draft;
    if (part->step != OWN_CHECKPOINT_EVERY || (draft && draft->generation != part->generation))
        return;

    if (!draft)
        scheduler->draft = message_copy(part);
    for (size_t i = 0; draft && i < part->n_files; i++)
        *MESSAGE_APPEND(draft, files) = message_copy(part->files[i]);
    if (++scheduler->parts == part->parts)
        commit_checkpoint(scheduler);
}

static void resize(struct scheduler *scheduler, struct worker *asker, const char *how)
{
    end_generation(scheduler, &scheduler->stop.paused);
    if (strcmp(how, "grow") == 0)
        start_worker(scheduler);
    else
        asker->is_leaving = true;
    begin_generation(scheduler);
}

static void take_report(struct scheduler *scheduler, struct worker *worker)
{
    ActorReport *report = packet_receive(worker->socket, &actor_report__descriptor);
    if (!report) {
        stop_worker(worker);
        if (scheduler->job->replaces && !scheduler->is_finishing)
            start_worker(scheduler);
        recover(scheduler);
    } else if (report->kind_case == ACTOR_REPORT__KIND_REPLY) {
        take_reply(scheduler, worker, report->reply);
    } else if (report->kind_case == ACTOR_REPORT__KIND_GROUP_READY) {
        take_group_ready(scheduler, report->group_ready);
    } else if (report->kind_case == ACTOR_REPORT__KIND_CHECKPOINT) {
        take_checkpoint_part(scheduler, report->checkpoint);
    } else {
        resize(scheduler, worker, report->stuck);
    }
    message_free(report);
}

/* The job */

static bool is_over(const struct scheduler *scheduler)
{
    bool is_any_training = false;
    for (size_t i = 0; i < scheduler->worker_count; i++)
        is_any_training |= scheduler->workers[i].is_training;
    return *scheduler->report->error || (scheduler->is_finishing && !is_any_training);
}

static void serve(struct scheduler *scheduler)
{
    while (!is_over(scheduler)) {
        struct pollfd polled[JOB_MAX_WORKERS];
        size_t count = scheduler->worker_count;
        for (size_t i = 0; i < count; i++)
            polled[i] = (struct pollfd){scheduler->workers[i].socket, .events = POLLIN};
        if (poll(polled, count, SILENCE_MS) == 0)
            snprintf(scheduler->report->error, sizeof scheduler->report->error, "the job hangs");
        for (size_t i = 0; i < count; i++)
            if (polled[i].revents && scheduler->workers[i].socket >= 0)
                take_report(scheduler, &scheduler->workers[i]);
    }
}

static void reap(struct scheduler *scheduler)
{
    struct job_report *report = scheduler->report;
    for (size_t i = 0; i < scheduler->worker_count; i++) {
        stop_worker(&scheduler->workers[i]);
        if (*report->error)
            kill(scheduler->workers[i].pid, SIGKILL);
    }
    for (size_t i = 0; i < scheduler->worker_count; i++) {
        int ending = 0;
        waitpid(scheduler->workers[i].pid, &ending, 0);
        if (WIFEXITED(ending) ? WEXITSTATUS(ending) != 0 : WTERMSIG(ending) != SIGKILL)
            snprintf(report->error, sizeof report->error, "worker %zu crashed, with the status %#x", i,
                     ending);
        message_free(scheduler->workers[i].endpoint);
    }
}

const struct job_report *job_run(const struct job *job)
{
    static struct job_report *report;
    if (!report)
        report = mmap(NULL, sizeof *report, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct scheduler scheduler = {job, report, path_join(path_temporary(), "troupe-engine-XXXXXX"),
                                  .stop = STOP_REQUEST__INIT};
    if (report == MAP_FAILED || !mkdtemp(scheduler.folder))
        abort();

    memset(report, 0, sizeof *report);
    while (scheduler.worker_count < job->workers)
        start_worker(&scheduler);
    begin_generation(&scheduler);
    serve(&scheduler);
    reap(&scheduler);

    path_remove(scheduler.folder);
    free(scheduler.folder);
    message_free(scheduler.draft);
    return report;
}
