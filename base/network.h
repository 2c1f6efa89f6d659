/* This machine's addresses. The caller frees each result. */
#pragma once

#include "base/error.h"

#include <stdbool.h>
#include <stdint.h>

/* Whether the host is a wildcard such as 0.0.0.0. */
bool host_is_any(const char *host);

/* Of a numeric address. */
bool host_is_loopback(const char *host);

/* An address that other machines may reach: that of the first interface that is up and is not loopback, or
 * else 127.0.0.1. */
char *host_outward(void);

/* The address from which this machine reaches `peer`. Nothing is sent. NULL if there is no route, or no such
 * name. */
char *host_toward(const char *peer);

/* The name of the interface that has that address; NULL if none does. */
char *host_interface(const char *host);

/* Resolves a host's name, or an address, to a numeric address. */
enum status host_resolve(const char *host, char **out, struct error *err);

/* Has the kernel break the connection, or the attempt at one, once the other machine has not answered for
 * about that long. A process there that is only slow breaks nothing, as long as it reads what is sent. */
void socket_set_timeout(int fd, int64_t timeout_ms);

struct listener {
    int fd, port;
    bool is_loopback;
};

/* A non-blocking TCP socket on that address and no other. Port 0 picks a free one. */
enum status listener_open(const char *host, int port, struct listener *out, struct error *err);
