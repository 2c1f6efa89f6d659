/* Where a server listens, the token that it asks of every call, and the certificate that identifies it. */
#pragma once

#include "base/error.h"
#include "base/text.h"

#include <stdbool.h>
#include <stdint.h>

enum { PEM_MAX_BYTES = 1024 };

/* Every certificate is made out to this name. A client trusts one certificate only, so the name proves
 * nothing, and the server can be reached by any address. */
#define CERTIFICATE_NAME "troupe"

/* What a server says of a token that it does not know. */
#define TOKEN_UNKNOWN "the token is missing or wrong, or has been revoked"

struct contact {
    char address[288]; /* HOST:PORT, or a private socket */
    char token[65];
    char certificate[PEM_MAX_BYTES]; /* empty only for a private socket */
    uint64_t lease; /* unless it is 0, jobs that are submitted there end when that lease does */
};

/* A random token, and a random Unix socket in the abstract namespace, which has no file to leave
 * behind. Any local user can connect to such a socket, so it is the token that makes it private. */
enum status contact_create_private(struct contact *out, struct error *err);

/* Any other contact uses TLS. */
bool contact_is_private(const struct contact *contact);

/* Set for the processes of a Python program's own cluster. A program that is suspended keeps its connections
 * to them. */
#define OWN_CLUSTER_VARIABLE "TROUPE_OWN_CLUSTER"
bool contact_is_of_own_cluster(const struct contact *contact);

enum status contact_create_token(struct contact *out, struct error *err);

/* Whether it could be one. gRPC would abort on a header with other characters. */
bool token_is_well_formed(const char *token);

/* What a link to the dashboard carries. It only lets its holder look, and does not reveal `token`. */
struct short_string token_of_viewer(const char *token);

/* Puts brackets around an IPv6 host. */
void contact_set_address(struct contact *contact, const char *host, int port);

/* Describes the failure of a call to the scheduler, of which gRPC said `why`. */
void contact_explain(const struct contact *contact, const char *why, struct error *err);

/* The address from which this machine reaches a contact that is not private. The caller frees *out. */
enum status contact_find_own_host(const struct contact *contact, char **out, struct error *err);

/* Takes HOST:PORT apart. The caller frees *host. */
enum status address_split(const char *address, char **host, int *port, struct error *err);

/* Children get the contact through their environment, which, unlike an argument list, other users
 * cannot read. The caller frees the "NAME=VALUE" string. */
char *contact_export(const struct contact *contact);

/* Also removes it from the environment, so call it before any thread starts. */
enum status contact_import(struct contact *out, struct error *err);

/* Never 0. For telling one process from any other. */
uint64_t random_identity(void);
