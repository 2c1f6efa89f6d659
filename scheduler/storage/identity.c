#include "scheduler/storage/identity.h"

#include "base/memory.h"

#include <openssl/hmac.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Replaces `value` with the stored one, or stores it. */
static enum status load_or_store(struct store *store, const char *name, char *value, size_t size,
                                 struct error *err)
{
    struct text stored = {0};
    enum status status = store_read_setting(store, name, &stored, err);
    if (status == STATUS_OK && stored.length > 0)
        snprintf(value, size, "%s", stored.data);
    else if (status == STATUS_OK)
        status = store_write_setting(store, name, value, err);
    text_free(&stored);
    return status;
}

enum status identity_load(struct store *store, struct identity *out, struct error *err)
{
    const struct {
        const char *name;
        char *value;
        size_t size;
    } secrets[] = {
        {"token", out->contact.token, sizeof out->contact.token},
        {"certificate", out->scheduler.certificate, PEM_MAX_BYTES},
        {"key", out->scheduler.key, PEM_MAX_BYTES},
        {"actors' certificate", out->actors.certificate, PEM_MAX_BYTES},
        {"actors' key", out->actors.key, PEM_MAX_BYTES},
    };

    *out = (struct identity){0};
    enum status status = contact_create_token(&out->contact, err);
    if (status == STATUS_OK)
        status = credentials_create(&out->scheduler, err);
    if (status == STATUS_OK)
        status = credentials_create(&out->actors, err);
    if (status == STATUS_OK)
        status = store_begin(store, err);
    for (size_t i = 0; status == STATUS_OK && i < COUNT_OF(secrets); i++)
        status = load_or_store(store, secrets[i].name, secrets[i].value, secrets[i].size, err);
    return store_commit(store, status, err);
}

struct digest identity_sign(const struct identity *identity, const char *text)
{
    const char *key = identity->contact.token;
    unsigned char mac[SHA256_DIGEST_LENGTH];
    if (!HMAC(EVP_sha256(), key, (int)strlen(key), (const unsigned char *)text, strlen(text), mac, NULL))
        abort(); /* it has run out of memory */

    struct digest digest;
    for (size_t i = 0; i < sizeof mac; i++)
        snprintf(digest.hex + 2 * i, 3, "%02x", mac[i]);
    return digest;
}
