/* Where a scheduler listens, and the token that it asks of every call. */
#pragma once

#include "base/error.h"

struct contact {
    char address[128]; /* a gRPC target */
    char token[65];
};

/* A random token, and a random Unix socket in the abstract namespace, which has no file to leave
 * behind. Any local user can connect to such a socket, so it is the token that makes it private. */
enum status contact_create_private(struct contact *out, struct error *err);

/* Children get the contact through their environment, which, unlike an argument list, other users
 * cannot read. The caller frees the "NAME=VALUE" string. */
char *contact_export(const struct contact *contact);

/* Also removes it from the environment, so call it before any thread starts. */
enum status contact_import(struct contact *out, struct error *err);
