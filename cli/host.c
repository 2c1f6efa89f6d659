/* lib/troupe/executor.so: what `troupe _actor` does, for a guest's process. */
#include "base/file.h"
#include "cli/command.h"
#include "cli/entry.h"
#include "worker/model/guest.h"

#include <limits.h>
#include <malloc.h>

/* PyTorch frees and allocates its activations in every step. Memory that went back to the kernel would come
 * back a page fault at a time. */
static void keep_freed_memory(void)
{
    mallopt(M_MMAP_THRESHOLD, 32 << 20); /* the most that glibc takes */
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

int troupe_guest_serve(const struct guest *guest, int argc, char **argv)
{
    process_enter();
    keep_freed_memory();
    path_set_program(argv[0]);

    struct error err = {""};
    struct arguments arguments;
    enum status status = arguments_parse(&command_actor, argc, argv, &arguments, &err);
    if (status == STATUS_OK)
        status = guest_admit(guest, &err);
    if (status == STATUS_OK)
        status = command_actor.run(&arguments, &err);
    arguments_free(&arguments);
    return process_leave(status, &err);
}
