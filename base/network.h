/* This machine's addresses. The caller frees each result. */
#pragma once

#include "base/error.h"

#include <stdbool.h>

/* As 0.0.0.0, which means all of them. */
bool host_is_any(const char *host);

/* One that other machines may reach: that of the first interface that is up and is not loopback, if there is
 * one. */
char *host_outward(void);

/* The one from which this machine reaches `peer`. Nothing is sent. NULL if there is no route, or no such
 * name. */
char *host_toward(const char *peer);

/* The name of the interface that has that address; NULL if none does. */
char *host_interface(const char *host);

/* A name or an address, as an address. */
enum status host_resolve(const char *host, char **out, struct error *err);

struct listener {
    int fd, port;
    bool is_loopback;
};

/* A non-blocking TCP socket on that address and no other. Port 0 picks a free one. */
enum status listener_open(const char *host, int port, struct listener *out, struct error *err);
