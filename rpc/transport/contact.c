#include "rpc/transport/contact.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/network.h"
#include "base/scalar.h"

#include <openssl/hmac.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define VARIABLE "TROUPE_CONTACT"
#define PRIVATE_PREFIX "unix-abstract:troupe-"

enum { TOKEN_BYTES = 32, NAME_BYTES = 12, VIEWER_BYTES = 20 };

static enum status write_random(size_t count, char *out, struct error *err)
{
    unsigned char bytes[TOKEN_BYTES];
    if (getrandom(bytes, count, 0) != (ssize_t)count)
        return error_set_errno(err, STATUS_FAILED, "make a token");
    for (size_t i = 0; i < count; i++)
        snprintf(out + 2 * i, 3, "%02x", bytes[i]);
    return STATUS_OK;
}

enum status contact_create_token(struct contact *out, struct error *err)
{
    return write_random(TOKEN_BYTES, out->token, err);
}

bool token_is_well_formed(const char *token)
{
    for (const char *c = token; *c; c++)
        if (*c <= ' ' || *c > '~')
            return false;
    return *token && strlen(token) <= (size_t)2 * TOKEN_BYTES;
}

struct short_string token_of_viewer(const char *token)
{
    static const unsigned char purpose[] = "dashboard";
    unsigned char digest[EVP_MAX_MD_SIZE];
    memory_require(HMAC(EVP_sha256(), token, (int)strlen(token), purpose, sizeof purpose, digest, NULL));

    struct short_string viewer;
    for (size_t i = 0; i < VIEWER_BYTES; i++)
        snprintf(viewer.string + 2 * i, 3, "%02x", digest[i]);
    return viewer;
}

enum status contact_create_private(struct contact *out, struct error *err)
{
    *out = (struct contact){.address = PRIVATE_PREFIX};
    enum status status = write_random(NAME_BYTES, out->address + strlen(PRIVATE_PREFIX), err);
    return status == STATUS_OK ? contact_create_token(out, err) : status;
}

bool contact_is_private(const struct contact *contact)
{
    return strncmp(contact->address, PRIVATE_PREFIX, strlen(PRIVATE_PREFIX)) == 0;
}

bool contact_is_of_own_cluster(const struct contact *contact)
{
    static const char loopback[] = "127.0.0.1:";
    return getenv(OWN_CLUSTER_VARIABLE) && strncmp(contact->address, loopback, strlen(loopback)) == 0;
}

void contact_set_address(struct contact *contact, const char *host, int port)
{
    snprintf(contact->address, sizeof contact->address, strchr(host, ':') ? "[%.255s]:%d" : "%.255s:%d", host,
             port);
}

void contact_explain(const struct contact *contact, const char *why, struct error *err)
{
    const char *last = strrchr(why, ':');
    if (contact_is_private(contact))
        error_format(err, "lost the scheduler: %s", why);
    else if (strstr(why, "handshake"))
        error_format(err,
                     "what listens at %s does not have the certificate in the cluster file; "
                     "copy the scheduler's cluster.yaml again",
                     contact->address);
    else
        error_format(err, "cannot reach the scheduler at %s:%s%s", contact->address, last ? "" : " ",
                     last ? last + 1 : why);
}

enum status contact_find_own_host(const struct contact *contact, char **out, struct error *err)
{
    char *scheduler;
    enum status status = address_split(contact->address, &scheduler, &(int){0}, err);
    if (status != STATUS_OK)
        return status;

    *out = host_toward(scheduler);
    free(scheduler);
    return *out ? STATUS_OK
                : error_set(err, STATUS_FAILED, "this machine has no route to the scheduler at %s",
                            contact->address);
}

enum status address_split(const char *address, char **host, int *port, struct error *err)
{
    const char *colon = strrchr(address, ':');
    int64_t number;
    if (!colon || colon == address || colon - address > 255 ||
        !scalar_integer(colon + 1, 0, 65535, &number, err))
        return error_set(err, STATUS_INVALID, "expected HOST:PORT, found %s", format_quoted(address).string);

    bool has_brackets = address[0] == '[' && colon[-1] == ']';
    *host = string_format("%.*s", (int)(colon - address) - 2 * has_brackets, address + has_brackets);
    *port = (int)number;
    return STATUS_OK;
}

char *contact_export(const struct contact *contact)
{
    return string_format(VARIABLE "=%s %s %s", contact->address, contact->token, contact->certificate);
}

enum status contact_import(struct contact *out, struct error *err)
{
    const char *value = getenv(VARIABLE);
    *out = (struct contact){0};
    if (!value || sscanf(value, "%287s %64s %1023[^*]", out->address, out->token, out->certificate) < 2)
        return error_set(err, STATUS_INVALID, "this command is started by troupe itself, not by hand");

    unsetenv(VARIABLE);
    return STATUS_OK;
}

uint64_t random_identity(void)
{
    uint64_t identity = (uint64_t)clock_unix_microseconds();
    return getrandom(&identity, sizeof identity, 0) < 0 ? identity : identity | 1;
}
