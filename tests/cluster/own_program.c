/* A command that attaches to its job, and trains tests/engine/own_loop.c there.
 *
 *     own_program CONTROL [KEYS]
 *
 * CONTROL is a folder through which a test steers it. At each place, it creates `at-PLACE-WORKER` with its
 * pid in it. It then waits for as long as `hold-PLACE` or `hold-PLACE-WORKER` exists, and exits with the
 * status in `exit-PLACE-WORKER` if there is one. The places are `start`, `step1` to `step8`, `end` and
 * `exit`. */
#include "base/fault.h"
#include "base/file.h"
#include "rpc/client/attach.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/message.h"
#include "tests/engine/own_loop.h"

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

/* With `is_own`, the name ends with the worker's number. The caller frees it. */
static char *control_file(const char *verb, const char *place, bool is_own)
{
    return is_own ? string_format("%s/%s-%s-%u", program.control, verb, place, program.attachment.worker)
                  : string_format("%s/%s-%s", program.control, verb, place);
}

static void reach(const char *place)
{
    char *paths[] = {control_file("at", place, true), control_file("hold", place, false),
                     control_file("hold", place, true), control_file("exit", place, true)};
    struct text pid = {0};
    text_printf(&pid, "%d", getpid());
    file_replace_private(paths[0], &pid, &(struct error){0});
    while (path_exists(paths[1]) || path_exists(paths[2]))
        usleep(2000);

    char status[8] = "";
    if (file_read_at(paths[3], 0, status, sizeof status - 1) > 0)
        _exit((int)strtol(status, NULL, 10));
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        free(paths[i]);
    text_free(&pid);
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
        reach("end");
        if (has_run_end)
            save_result();
        status = agree_on_end(engine, err);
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
    struct own_settings settings = {STATE_IN_BLOCKS, (int)job->trainer->zero_stage,
                                    (size_t)job->recovery->mirrors, job->trainer->exact, finish};
    printf("worker %u: gpu %d, device %s, stage %d, mirrors %zu, resume '%s'\n", program.attachment.worker,
           program.attachment.gpu, job->device, settings.zero_stage, settings.mirrors, job->resume);
    fflush(stdout);
    message_free(job);

    actor_reply(program.actor, STATUS_OK, NULL, NULL);
    return own_loop_train(&settings, program.actor, &program.outcome);
}

static enum status attach(const char *keys, struct error *err)
{
    char *accepted[] = {"backend",          "trainer.zero_stage", "trainer.exact",
                        "recovery.mirrors", "checkpoint.dir",     "checkpoint.keep"};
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
    reach("exit");
    return status == STATUS_OK            ? 0
           : status == STATUS_INTERRUPTED ? ATTACH_EXIT_STOPPED
           : status == STATUS_REJOIN      ? ATTACH_EXIT_REJOIN
                                          : 1;
}
