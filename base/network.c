#include "base/network.h"

#include "base/memory.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <string.h>
#include <unistd.h>

static char *spell(const struct sockaddr *address)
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

char *host_outward(void)
{
    struct ifaddrs *all = NULL;
    char *host = NULL;
    getifaddrs(&all);
    for (const struct ifaddrs *one = all; one && !host; one = one->ifa_next)
        if (one->ifa_addr && one->ifa_addr->sa_family == AF_INET &&
            (one->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
            host = spell(one->ifa_addr);
    freeifaddrs(all);
    return host ? host : string_copy("127.0.0.1");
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
    return has_route ? spell((struct sockaddr *)&ours) : NULL;
}

enum status host_resolve(const char *host, char **out, struct error *err)
{
    struct addrinfo *all;
    int failure = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    if (failure)
        return error_set(err, STATUS_INVALID, "%.255s: %s", host, gai_strerror(failure));
    *out = spell(preferred(all)->ai_addr);
    freeaddrinfo(all);
    return STATUS_OK;
}
