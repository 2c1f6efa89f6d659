#include "rpc/transport/acceptor.h"

#include "base/memory.h"
#include "base/network.h"
#include "base/numbers.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_SILENT = 1024, MAX_RESERVED = 1024, ACCEPTS_PER_TURN = 64, RETRY_MS = 100 };

struct silent {
    struct silent *next;
    struct acceptor *acceptor;
    int fd;
    struct watch *watch;
};

struct acceptor {
    struct loop *loop;
    struct listener listeners[2]; /* a wildcard has one for IPv4 and one for IPv6 */
    struct watch *watches[2];
    struct timer retry;
    void (*admit)(void *context, int listener, int fd);
    void *context;

    struct silent *silent; /* oldest first */
    size_t silent_count;
};

static size_t descriptor_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

/* Returns its descriptor. */
static int release(struct acceptor *acceptor, struct silent *silent)
{
    struct silent **link = &acceptor->silent;
    while (*link != silent)
        link = &(*link)->next;
    *link = silent->next;
    acceptor->silent_count--;

    int fd = silent->fd;
    watch_stop(silent->watch);
    free(silent);
    return fd;
}

static void admit_if_heard(void *context)
{
    struct silent *silent = context;
    struct acceptor *acceptor = silent->acceptor;
    ssize_t length = recv(silent->fd, &(char){0}, 1, MSG_PEEK);
    if (length > 0)
        acceptor->admit(acceptor->context, acceptor->listeners[0].fd, release(acceptor, silent));
    else if (length == 0 || errno != EAGAIN)
        close(release(acceptor, silent));
}

static void hold(struct acceptor *acceptor, int fd)
{
    struct silent **link = &acceptor->silent;
    while (*link)
        link = &(*link)->next;
    struct silent *silent = *link = memory_new(1, sizeof *silent);
    *silent = (struct silent){.acceptor = acceptor, .fd = fd};
    acceptor->silent_count++;

    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (watch_start(acceptor->loop, fd, admit_if_heard, silent, &silent->watch, &(struct error){0}) ==
        STATUS_OK)
        admit_if_heard(silent);
    else
        close(release(acceptor, silent));
}

static enum status watch_listeners(struct acceptor *acceptor, struct error *err);

static void unwatch_listeners(struct acceptor *acceptor)
{
    for (size_t i = 0; i < COUNT_OF(acceptor->watches); i++) {
        watch_stop(acceptor->watches[i]);
        acceptor->watches[i] = NULL;
    }
}

static void retry(void *context)
{
    watch_listeners(context, &(struct error){0});
}

/* The kernel gives the lowest free number, so a high one means that few are left. */
static bool accept_one(struct acceptor *acceptor, int listener)
{
    size_t limit = descriptor_limit();
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        unwatch_listeners(acceptor);
        timer_start(acceptor->loop, &acceptor->retry, RETRY_MS, retry, acceptor);
    }
    if (fd < 0)
        return false;

    if (acceptor->silent_count >= size_min(MAX_SILENT, limit / 4))
        close(release(acceptor, acceptor->silent));
    if ((size_t)fd < limit - size_min(MAX_RESERVED, limit / 4))
        hold(acceptor, fd);
    else
        close(fd);
    return true;
}

static void accept_some(void *context)
{
    struct acceptor *acceptor = context;
    for (size_t i = 0; i < COUNT_OF(acceptor->listeners); i++)
        for (int count = 0; acceptor->watches[i] && count < ACCEPTS_PER_TURN; count++)
            if (!accept_one(acceptor, acceptor->listeners[i].fd))
                break;
}

static enum status watch_listeners(struct acceptor *acceptor, struct error *err)
{
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(acceptor->listeners); i++)
        if (acceptor->listeners[i].fd >= 0)
            status = watch_start(acceptor->loop, acceptor->listeners[i].fd, accept_some, acceptor,
                                 &acceptor->watches[i], err);
    return status;
}

/* A machine may lack the other family. */
static struct listener listen_on_other_family(const char *host, int port)
{
    struct listener other;
    const char *wildcard = strchr(host, ':') ? "0.0.0.0" : "::";
    bool listens =
        host_is_any(host) && listener_open(wildcard, port, &other, &(struct error){0}) == STATUS_OK;
    return listens ? other : (struct listener){.fd = -1};
}

enum status acceptor_open(struct loop *loop, const char *host, int port,
                          void (*admit)(void *context, int listener, int fd), void *context,
                          struct acceptor **out, struct error *err)
{
    struct listener listener;
    enum status status = listener_open(host, port, &listener, err);
    if (status != STATUS_OK)
        return status;

    struct acceptor *acceptor = memory_new(1, sizeof *acceptor);
    *acceptor = (struct acceptor){
        loop, {listener, listen_on_other_family(host, listener.port)}, .admit = admit, .context = context};
    status = watch_listeners(acceptor, err);
    if (status == STATUS_OK)
        *out = acceptor;
    else
        acceptor_close(acceptor);
    return status;
}

int acceptor_port(const struct acceptor *acceptor)
{
    return acceptor->listeners[0].port;
}

void acceptor_close(struct acceptor *acceptor)
{
    if (!acceptor)
        return;

    timer_stop(acceptor->loop, &acceptor->retry);
    unwatch_listeners(acceptor);
    while (acceptor->silent)
        close(release(acceptor, acceptor->silent));
    for (size_t i = 0; i < COUNT_OF(acceptor->listeners); i++)
        if (acceptor->listeners[i].fd >= 0)
            close(acceptor->listeners[i].fd);
    free(acceptor);
}
