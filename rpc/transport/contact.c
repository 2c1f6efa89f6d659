#include "rpc/transport/contact.h"

#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#define VARIABLE "TROUPE_CONTACT"

enum { TOKEN_BYTES = 32, NAME_BYTES = 12 };

static void write_hex(const unsigned char *bytes, size_t count, char *out)
{
    for (size_t i = 0; i < count; i++)
        snprintf(out + 2 * i, 3, "%02x", bytes[i]);
}

enum status contact_create_private(struct contact *out, struct error *err)
{
    unsigned char random[TOKEN_BYTES + NAME_BYTES];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return error_set_errno(err, STATUS_FAILED, "make a token");

    write_hex(random, TOKEN_BYTES, out->token);
    int length = snprintf(out->address, sizeof out->address, "unix-abstract:troupe-");
    write_hex(random + TOKEN_BYTES, NAME_BYTES, out->address + length);
    return STATUS_OK;
}

char *contact_export(const struct contact *contact)
{
    return string_format(VARIABLE "=%s %s", contact->address, contact->token);
}

enum status contact_import(struct contact *out, struct error *err)
{
    const char *value = getenv(VARIABLE);
    if (!value || sscanf(value, "%127s %64s", out->address, out->token) != 2)
        return error_set(err, STATUS_INVALID, "this command is started by `troupe run`, not by hand");

    unsetenv(VARIABLE);
    return STATUS_OK;
}
