/* The process of one actor, as its node starts it. */
#include "base/backtrace.h"
#include "base/clock.h"
#include "base/crash_context.h"
#include "base/file.h"
#include "base/process.h"
#include "cli/command.h"
#include "worker/actor/methods.h"
#include "worker/loop/executor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* The first call says which kind of actor this is. */
static enum status serve(const struct actor_settings *settings, struct error *err)
{
    struct actor *actor = NULL;
    struct actor_call first;
    enum status status = actor_open(settings, &actor, err);
    if (status == STATUS_OK && actor_next_call(actor, &first))
        (*first.method ? executor_serve : methods_serve)(actor, &first);
    actor_close(actor);
    return status;
}

static bool is_being_debugged(void)
{
    char status[4096] = "";
    file_read_at("/proc/self/status", 0, status, sizeof status - 1);
    return !strstr(status, "TracerPid:\t0\n");
}

static void await_debugger(void)
{
    enum { WAIT_S = 600, POLL_US = 50000 };
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* or Yama would let only our ancestors attach */
    fprintf(stderr, "troupe: this worker waits up to %d s for a debugger: gdb -p %d\n", WAIT_S, getpid());
    int64_t deadline = clock_milliseconds() + INT64_C(1000) * WAIT_S;
    while (!is_being_debugged() && clock_milliseconds() < deadline)
        usleep(POLL_US);
}

static enum status run_actor(const struct arguments *arguments, struct error *err)
{
    struct actor_settings settings = {0};
    int64_t numbers[3] = {0};
    enum status status = contact_import(&settings.contact, err);
    if (status == STATUS_OK)
        status = crash_context_adopt(PROCESS_EXTRA_FD, err);
    for (int i = 0; status == STATUS_OK && i < 3; i++)
        status = argument_integer("an operand", arguments->operands[i], 0, UINT32_MAX, &numbers[i], err);
    if (status != STATUS_OK)
        return status;

    settings.job = (uint32_t)numbers[0];
    settings.worker = (uint32_t)numbers[1];
    settings.heartbeat_ms = numbers[2];
    setvbuf(stdout, NULL, _IOLBF, 0); /* what a plugin prints appears as it goes, and survives a kill */
    backtrace_begin_watching();
    if (getenv("TROUPE_WAIT_FOR_DEBUGGER"))
        await_debugger();
    return serve(&settings, err);
}

const struct command command_actor = {.name = "_actor",
                                      .usage = "JOB WORKER HEARTBEAT_MS",
                                      .details = INTERNAL_DETAILS,
                                      .operand_count = 3,
                                      .run = run_actor};
