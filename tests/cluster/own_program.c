/* A command that attaches to its job, and trains tests/engine/own_loop.c there.
 *
 *     own_program CONTROL [KEYS]
 *
 * CONTROL is a folder through which programs.py steers it. Its places are `start`, `step1` to `step8`, `end`
 * and `exit`. At each it creates `at-PLACE-WORKER`, with its pid in it. It then waits for as long as
 * `hold-PLACE` or `hold-PLACE-WORKER` exists, and exits with the status in `exit-PLACE-WORKER` if there is
 * one. With `fail-end-WORKER` it reports a failure. It also creates `at-stopping-WORKER`,
 * `at-regrouping-WORKER` and `at-warned-WORKER` as it is told those things. The main worker saves its outcome
 * as `result`. */
#include "base/fault.h"
#include "base/file.h"
#include "base/signals.h"
#include "rpc/client/attach.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "tests/engine/own_loop.h"
#include "worker/elastic/rendezvous.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct {
    const char *control;
    struct attachment attachment;
    struct actor *actor;
    struct own_outcome outcome;
    int64_t step;
} program;

/* The caller frees it. */
static char *own_file(const char *verb, const char *place)
{
    return string_format("%s/%s-%s-%u", program.control, verb, place, program.attachment.worker);
}

static bool is_told(const char *verb, const char *place)
{
    char *ours = own_file(verb, place), *everyones = string_format("%s/%s-%s", program.control, verb, place);
    bool exists = path_exists(ours) || path_exists(everyones);
    free(everyones);
    free(ours);
    return exists;
}

static void announce(const char *place)
{
    char *path = own_file("at", place);
    struct text pid = {0};
    text_printf(&pid, "%d", getpid());
    file_replace_private(path, &pid, &(struct error){0});
    text_free(&pid);
    free(path);
}

static void reach(const char *place)
{
    for (announce(place); is_told("hold", place); usleep(2000))
        if (program.actor && actor_take_warning(program.actor))
            announce("warned");

    char status[8] = "", *path = own_file("exit", place);
    if (file_read_at(path, 0, status, sizeof status - 1) > 0)
        _exit((int)strtol(status, NULL, 10));
    free(path);
}

__typeof__(rendezvous_interrupt) __real_rendezvous_interrupt, __wrap_rendezvous_interrupt;

void __wrap_rendezvous_interrupt(struct rendezvous *rendezvous, const void *note, size_t size)
{
    __real_rendezvous_interrupt(rendezvous, note, size);
    announce(note ? "regrouping" : "stopping");
}

/* The loop's fault points serve as its hooks. */
void fault_point(const char *name, int64_t step)
{
    program.step = step > 0 ? step : program.step;
    if (strcmp(name, "backward") == 0) {
        char *place = string_format("step%d", (int)program.step);
        reach(place);
        free(place);
    } else if (strcmp(name, "end") == 0) {
        StepRecord taken = STEP_RECORD__INIT;
        taken.step = program.step;
        taken.grad_norm = NAN;
        Record record = RECORD__INIT;
        record.kind_case = RECORD__KIND_STEP;
        record.step = &taken;
        record.number = (uint64_t)program.step << OUTPUT_RECORD_STEP_SHIFT;
        actor_publish(program.actor, &record);
    }
}

/* To a peer that is still in the last vote, an exit would look like a failure. So a barrier follows it. */
static enum status agree_on_end(struct elastic *engine, struct error *err)
{
    enum status status;
    do
        status = elastic_vote(engine, STATUS_OK, &(struct ballot){.operation = "the end"}, err);
    while (status == STATUS_RETRY);

    struct operation barrier = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1,
                                .is_on_host = true};
    if (status == STATUS_OK)
        collective_run(elastic_group(engine)->collective, &barrier, &(struct error){0});
    return status;
}

static void save_result(void)
{
    struct text bytes = {(char *)&program.outcome.result, .length = sizeof program.outcome.result};
    file_replace_private("result", &bytes, &(struct error){0});
}

static enum status finish(struct elastic *engine, enum status status, struct error *err)
{
    char has_run_end = (char)(status == STATUS_OK && program.outcome.rank == 0);
    if (status == STATUS_OK) {
        elastic_await_checkpoint(engine);
        actor_flush(program.actor, err);
        signals_release_sigterm();
        reach("end");
        if (has_run_end)
            save_result();
        status = is_told("fail", "end") ? error_set(err, STATUS_FAILED, "the program gave up")
                                        : agree_on_end(engine, err);
    }
    elastic_leave(engine, status, &(struct text){&has_run_end, .length = 1}, err);
    return status;
}

static enum status train(void)
{
    struct actor_call prepare;
    if (!actor_next_call(program.actor, &prepare))
        return STATUS_INTERRUPTED;

    JobSpec *job = message_unpack(&job_spec__descriptor,
                                  (ProtobufCBinaryData){prepare.size, (uint8_t *)prepare.argument});
    struct own_settings settings = {STATE_IN_BLOCKS,
                                    (int)job->trainer->zero_stage,
                                    (size_t)job->recovery->mirrors,
                                    job->trainer->exact,
                                    job,
                                    finish};
    printf("worker %u: gpu %d, device %s, stage %d, mirrors %zu, resume '%s'\n", program.attachment.worker,
           program.attachment.gpu, job->device, settings.zero_stage, settings.mirrors, job->resume);
    fflush(stdout);

    actor_reply(program.actor, STATUS_OK, NULL, NULL);
    enum status status = own_loop_train(&settings, program.actor, &program.outcome);
    message_free(job);
    return status;
}

static enum status attach(const char *keys, struct error *err)
{
    char *accepted[] = {"backend",        "trainer.zero_stage", "trainer.exact",    "recovery.mirrors",
                        "checkpoint.dir", "checkpoint.keep",    "trainer.log_every"};
    const char *ticket = getenv(ATTACH_VARIABLE);
    enum status status = ticket_read(ticket ? ticket : "", &program.attachment, err);
    if (status != STATUS_OK)
        return status;

    reach("start");
    return client_attach(ticket, keys, &(struct strings){accepted, COUNT_OF(accepted)}, &program.attachment,
                         err);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    program.control = argv[1];
    signal(SIGPIPE, SIG_IGN);

    struct error err;
    enum status status = attach(argc > 2 ? argv[2] : "{}", &err);
    const struct attachment *attachment = &program.attachment;
    struct actor_settings settings = {.contact = attachment->contact,
                                      .job = attachment->job,
                                      .worker = attachment->worker,
                                      .heartbeat_ms = attachment->heartbeat_ms,
                                      .is_in_program = true};
    if (status == STATUS_OK)
        status = actor_open(&settings, &program.actor, &err);
    if (status != STATUS_OK) {
        fprintf(stderr, "own_program: %s\n", err.message);
        return 1;
    }

    status = train();
    actor_close(program.actor);
    program.actor = NULL;
    signals_release_sigterm();
    reach("exit");
    return status == STATUS_OK            ? 0
           : status == STATUS_INTERRUPTED ? ATTACH_EXIT_STOPPED
           : status == STATUS_REJOIN      ? ATTACH_EXIT_REJOIN
                                          : 1;
}
