#include "base/network.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *address_to_string(const struct sockaddr *address)
{
    char host[NI_MAXHOST] = "";
    socklen_t size = address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    getnameinfo(address, size, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    return string_copy(host);
}

bool host_is_any(const char *host)
{
    return strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

bool host_is_loopback(const char *host)
{
    return strncmp(host, "127.", strlen("127.")) == 0 || strcmp(host, "::1") == 0;
}

char *host_outward(void)
{
    struct ifaddrs *all = NULL;
    char *host = NULL;
    getifaddrs(&all);
    for (const struct ifaddrs *one = all; one && !host; one = one->ifa_next)
        if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
            (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
            host = address_to_string(one->ifa_addr);
    freeifaddrs(all);
    return host ? host : string_copy("127.0.0.1");
}

char *host_interface(const char *host)
{
    struct ifaddrs *all = NULL;
    char *name = NULL;
    getifaddrs(&all);
    for (const struct ifaddrs *one = all; one && !name; one = one->ifa_next) {
        int family = one->ifa_addr ? one->ifa_addr->sa_family : AF_UNSPEC;
        char *address = family == AF_INET || family == AF_INET6 ? address_to_string(one->ifa_addr) : NULL;
        if (address && strcmp(address, host) == 0)
            name = string_copy(one->ifa_name);
        free(address);
    }
    freeifaddrs(all);
    return name;
}

/* IPv4 if the name has it. */
static const struct addrinfo *preferred(const struct addrinfo *all)
{
    for (const struct addrinfo *one = all; one; one = one->ai_next)
        if (one->ai_family == AF_INET)
            return one;
    return all;
}

char *host_toward(const char *peer)
{
    struct addrinfo *all;
    if (getaddrinfo(peer, "1", &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &all) != 0)
        return NULL;

    const struct addrinfo *theirs = preferred(all);
    struct sockaddr_storage ours = {0};
    int fd = socket(theirs->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool has_route = fd >= 0 && connect(fd, theirs->ai_addr, theirs->ai_addrlen) == 0 &&
                     getsockname(fd, (struct sockaddr *)&ours, &(socklen_t){sizeof ours}) == 0;
    if (fd >= 0)
        close(fd);
    freeaddrinfo(all);
    return has_route ? address_to_string((struct sockaddr *)&ours) : NULL;
}

enum status host_resolve(const char *host, char **out, struct error *err)
{
    struct addrinfo *all;
    int failure = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    if (failure)
        return error_set(err, STATUS_INVALID, "%.255s: %s", host, gai_strerror(failure));
    *out = address_to_string(preferred(all)->ai_addr);
    freeaddrinfo(all);
    return STATUS_OK;
}

/* See tcp(7). Probes begin well before the time is up, since it is checked only when one is due. */
void socket_set_timeout(int fd, int64_t timeout_ms)
{
    enum {
        MIN_TIMEOUT_MS = 2000,
        PROBES = 5,
        MAX_PROBE_SECONDS = 60
    }; /* a lost SYN is sent again after 1 s */
    int milliseconds = (int)size_max(MIN_TIMEOUT_MS, (size_t)timeout_ms);
    int probe_seconds = (int)size_min(MAX_PROBE_SECONDS, size_max(1, (size_t)milliseconds / PROBES / 1000));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &probe_seconds, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &probe_seconds, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof(int));
}

static bool is_loopback(const struct sockaddr *address)
{
    return address->sa_family == AF_INET
               ? ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

static bool bind_and_listen(int fd, const struct addrinfo *wanted, int *port)
{
    struct sockaddr_in6 bound = {0}; /* an IPv4 address has its port in the same place */
    if (wanted->ai_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    bool listens = bind(fd, wanted->ai_addr, wanted->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0 &&
                   getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) == 0;
    *port = ntohs(bound.sin6_port);
    return listens;
}

enum status listener_open(const char *host, int port, struct listener *out, struct error *err)
{
    struct addrinfo *all;
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    int failure = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    if (failure)
        return error_set(err, STATUS_INVALID, "%.255s: %s", host, gai_strerror(failure));

    const struct addrinfo *wanted = preferred(all);
    *out = (struct listener){socket(wanted->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                             .is_loopback = is_loopback(wanted->ai_addr)};
    enum status status = out->fd >= 0 && bind_and_listen(out->fd, wanted, &out->port)
                             ? STATUS_OK
                             : error_set_errno(err, STATUS_FAILED, "listen on %.255s:%d", host, port);
    if (status != STATUS_OK && out->fd >= 0)
        close(out->fd);
    freeaddrinfo(all);
    return status;
}
