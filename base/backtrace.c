#include "base/backtrace.h"

#include "base/crash_context.h"
#include "base/memory.h"
#include "base/path.h"
#include "base/signals.h"

#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

enum { MAX_FRAMES = 64, HANDLER_FRAMES = 3, NUMBER_BYTES = 2 + 2 * sizeof(uintptr_t) + 1 };

static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
static struct sigaction earlier[COUNT_OF(crashes)];
static int depth;
static bool is_alone;
static char *program;

/* In the handler, where printf is not safe. */

static char *format_hexadecimal(uintptr_t number, char out[NUMBER_BYTES])
{
    char *digit = out + NUMBER_BYTES - 1;
    for (*digit = '\0'; digit > out + 2; number /= 16)
        *--digit = "0123456789abcdef"[number % 16];
    out[0] = '0';
    out[1] = 'x';
    return out;
}

static void print_heading(int number)
{
    const struct crash_context *context = crash_context_own();
    bool has_hook = context->who[0] && context->hook[0];
    const char *parts[] = {"troupe: ",
                           context->who[0] ? context->who : "this process",
                           has_hook ? ": hook " : "",
                           has_hook ? context->hook : "",
                           " crashed with SIG",
                           signal_name(number),
                           "\n"};
    struct iovec pieces[COUNT_OF(parts)]; /* one write, so that no other output splits the line */
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        pieces[i] = (struct iovec){(char *)parts[i], strlen(parts[i])};
    while (writev(STDERR_FILENO, pieces, COUNT_OF(parts)) < 0 && errno == EINTR)
        continue;
}

/* The child inherits our list of mappings, which it might not be allowed to open. */
static void print_frames(void *const *frames, int count)
{
    static char numbers[MAX_FRAMES + 1][NUMBER_BYTES];
    int maps = open("/proc/self/maps", O_RDONLY);
    char *arguments[MAX_FRAMES + 4] = {program, "_backtrace",
                                       format_hexadecimal((uintptr_t)maps, numbers[0])};
    for (int i = 0; i < count; i++)
        arguments[3 + i] = format_hexadecimal((uintptr_t)frames[i], numbers[1 + i]);

    pid_t child;
    if (maps >= 0 && posix_spawn(&child, program, NULL, NULL, arguments, environ) == 0)
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR)
            continue;
    close(maps);
}

static void restore_handlers(void)
{
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &earlier[i], NULL);
}

/* After a call to a bad address, the unwinder would fault there too. So it is shown the caller, whose address
 * is on top of the stack. */
__attribute__((noinline)) static int unwind(const siginfo_t *info, ucontext_t *context,
                                            void *frames[MAX_FRAMES])
{
    greg_t *registers = context->uc_mcontext.gregs, code = registers[REG_RIP], stack = registers[REG_RSP];
    if (info->si_signo == SIGSEGV && (greg_t)info->si_addr == code) {
        registers[REG_RIP] = *(const greg_t *)stack - 1; /* NOLINT(performance-no-int-to-ptr) */
        registers[REG_RSP] += (greg_t)sizeof stack;
    }
    int count = backtrace(frames, MAX_FRAMES);
    registers[REG_RIP] = code;
    registers[REG_RSP] = stack;
    return count;
}

/* A fault comes again when the handler returns, with its address for a sanitizer or a core file. */
static void take_crash(int number, siginfo_t *info, void *context)
{
    restore_handlers();
    print_heading(number);

    void *frames[MAX_FRAMES];
    int count = unwind(info, context, frames);
    print_frames(frames + HANDLER_FRAMES, count - HANDLER_FRAMES);
    if (is_alone && crash_context_own()->who[0])
        _exit(2);
    if (info->si_code <= 0 || number == SIGTRAP)
        raise(number);
}

static void prepare(void)
{
    static char stack[128 << 10]; /* for a crash that has used up the thread's own */
    stack_t present;
    if (sigaltstack(NULL, &present) == 0 && present.ss_flags & SS_DISABLE)
        sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);

    backtrace(&(void *){NULL}, 1); /* which loads the unwinder, as a handler may not */
    program = path_of_program();
}

void backtrace_begin_watching(void)
{
    if (depth++ > 0)
        return;
    if (!program)
        prepare();

    struct sigaction action = {.sa_sigaction = take_crash, .sa_flags = SA_ONSTACK | SA_SIGINFO};
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        sigaction(crashes[i], &action, &earlier[i]);
}

void backtrace_end_watching(void)
{
    if (--depth == 0)
        restore_handlers();
}

static void report_exit(void)
{
    struct text place = {0};
    crash_context_describe(crash_context_own(), &place);
    if (place.length == 0)
        return;
    fprintf(stderr, "troupe: %s called exit\n", place.data + strlen(" in "));
    _exit(2);
}

void backtrace_watch_alone(void)
{
    is_alone = true;
    atexit(report_exit);
    backtrace_begin_watching();
}
