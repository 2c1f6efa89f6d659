#include "base/stack_trace.h"

#include "base/file.h"
#include "base/thread.h"

#include <elfutils/libdwfl.h>
#include <execinfo.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FRAMES = 64, HANDLER_FRAMES = 2, ANSWER_TIMEOUT_MS = 1000 };

static void *frames[MAX_FRAMES];
static atomic_int frame_count;
static struct sigaction earlier;

static void capture(int number)
{
    int count = backtrace(frames, MAX_FRAMES);
    if (earlier.sa_handler != SIG_DFL && earlier.sa_handler != SIG_IGN && !(earlier.sa_flags & SA_SIGINFO))
        earlier.sa_handler(number);
    frame_count = count;
    for (;;)
        pause();
}

static void print_frame(Dwfl *session, Dwarf_Addr address)
{
    Dwfl_Module *module = dwfl_addrmodule(session, address);
    const char *function = dwfl_module_addrname(module, address);
    const char *binary = dwfl_module_info(module, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
    int line = 0;
    const char *source = dwfl_lineinfo(dwfl_module_getsrc(module, address), NULL, &line, NULL, NULL, NULL);

    fprintf(stderr, "  %s in %s", function ? function : "?", binary ? basename(binary) : "?");
    if (source)
        fprintf(stderr, ", at %s:%d", basename(source), line);
    fprintf(stderr, "\n");
}

/* The standard search would also ask any server in DEBUGINFOD_URLS. */
static int find_no_other_file(Dwfl_Module *module, void **user, const char *name, Dwarf_Addr base,
                              const char *file, const char *link, GElf_Word checksum, char **found)
{
    (void)module, (void)user, (void)name, (void)base, (void)file, (void)link, (void)checksum, (void)found;
    return -1;
}

void stack_trace_print_addresses(FILE *maps, const uintptr_t *addresses, size_t count)
{
    static const Dwfl_Callbacks callbacks = {.find_elf = dwfl_linux_proc_find_elf,
                                             .find_debuginfo = find_no_other_file};
    Dwfl *session = dwfl_begin(&callbacks);
    if (session && dwfl_linux_proc_maps_report(session, maps) == 0 &&
        dwfl_report_end(session, NULL, NULL) == 0)
        for (size_t i = 0; i < count; i++)
            print_frame(session, addresses[i] - (i > 0)); /* past the innermost, each follows a call */
    dwfl_end(session);
}

static void print_frames(void)
{
    uintptr_t addresses[MAX_FRAMES];
    size_t count = 0;
    for (int i = HANDLER_FRAMES; i < frame_count; i++)
        addresses[count++] = (uintptr_t)frames[i];

    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return;
    stack_trace_print_addresses(maps, addresses, count);
    fclose(maps);
}

/* As in a driver, or on a network file system whose server is gone. */
static void print_kernel_wait(pid_t thread)
{
    char path[48], function[128] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/wchan", thread);
    file_read_at(path, 0, function, sizeof function - 1);
    fprintf(stderr, "  the thread takes no signal, and waits in the kernel's %s\n", function);
}

void stack_trace_print(pid_t thread)
{
    backtrace(frames, 1); /* which loads the unwinder, as a handler may not */
    sigaction(STACK_TRACE_SIGNAL, &(struct sigaction){.sa_handler = capture}, &earlier);
    thread_signal(thread, STACK_TRACE_SIGNAL);
    for (int waited = 0; frame_count == 0 && waited < ANSWER_TIMEOUT_MS; waited++)
        usleep(1000);

    if (frame_count > 0)
        print_frames();
    else
        print_kernel_wait(thread);
}
