#include "base/crash_context.h"

#include "base/memory.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static struct crash_context unshared, *ours = &unshared;

static void copy(char *field, size_t size, const char *string)
{
    size_t length = strnlen(string, size - 1);
    memcpy(field, string, length);
    field[length] = '\0';
}

void crash_context_enter(const char *who, const char *hook)
{
    copy(ours->hook, sizeof ours->hook, hook ? hook : "");
    copy(ours->who, sizeof ours->who, who);
}

void crash_context_leave(void)
{
    ours->who[0] = '\0';
}

const struct crash_context *crash_context_own(void)
{
    return ours;
}

static void *map(int fd)
{
    void *page = mmap(NULL, sizeof(struct crash_context), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return page == MAP_FAILED ? NULL : page;
}

enum status crash_context_create(int *fd, struct crash_context **out, struct error *err)
{
    *fd = memfd_create("troupe-crash-context", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && ftruncate(*fd, sizeof **out) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0 && /* or the child could give us SIGBUS */
        (*out = map(*fd)))
        return STATUS_OK;

    error_format_errno(err, "make a shared page");
    if (*fd >= 0)
        close(*fd);
    return STATUS_FAILED;
}

void crash_context_release(const struct crash_context *view)
{
    pages_unmap((void *)view, sizeof *view);
}

void crash_context_describe(const struct crash_context *view, struct text *out)
{
    if (view->who[0]) /* a wild write may have overwritten the NULs */
        text_printf(out, " in %.*s%s%.*s", (int)sizeof view->who, view->who, view->hook[0] ? ": hook " : "",
                    (int)sizeof view->hook, view->hook);
}

enum status crash_context_adopt(int fd, struct error *err)
{
    struct crash_context *page = map(fd);
    if (!page)
        return error_set_errno(err, STATUS_FAILED, "map the parent's page");
    close(fd);
    ours = page;
    return STATUS_OK;
}
