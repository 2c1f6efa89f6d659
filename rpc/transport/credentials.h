/* What a server proves itself with. */
#pragma once

#include "rpc/transport/contact.h"

/* A self-signed certificate and its key, as PEM. */
struct credentials {
    char certificate[PEM_MAX_BYTES], key[PEM_MAX_BYTES];
};

enum status credentials_create(struct credentials *out, struct error *err);
