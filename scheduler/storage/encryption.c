#include "scheduler/storage/encryption.h"

#include "base/file.h"
#include "rpc/proto/message.h"

#include <openssl/evp.h>
#include <openssl/rand.h>
#include <stdlib.h>
#include <string.h>

enum { NONCE_BYTES = 12, TAG_BYTES = 16, HEADER_BYTES = NONCE_BYTES + TAG_BYTES }; /* the text follows */

static void draw(unsigned char *bytes, int count)
{
    if (RAND_bytes(bytes, count) != 1)
        abort(); /* the kernel gives no random numbers */
}

enum status encryption_load_key(const char *path, struct encryption_key *out, struct error *err)
{
    if (path && path_exists(path))
        return file_read_at(path, 0, out->bytes, sizeof out->bytes) == sizeof out->bytes
                   ? STATUS_OK
                   : error_set(err, STATUS_INVALID, "%s cannot be read, or is cut short; put it back", path);

    draw(out->bytes, sizeof out->bytes);
    struct text contents = {(char *)out->bytes, .length = sizeof out->bytes};
    return path ? file_replace_private(path, &contents, err) : STATUS_OK;
}

/* Encrypts or decrypts the text in place. Returns whether the tag was right. */
static bool run_cipher(const struct encryption_key *key, ProtobufCBinaryData whole, bool encrypts)
{
    unsigned char *tag = whole.data + NONCE_BYTES, *text = whole.data + HEADER_BYTES;
    int length;
    EVP_CIPHER_CTX *cipher = memory_require(EVP_CIPHER_CTX_new());
    bool is_good = EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key->bytes, whole.data, encrypts) &&
                   EVP_CipherUpdate(cipher, text, &length, text, (int)(whole.len - HEADER_BYTES)) &&
                   (encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, tag)) &&
                   EVP_CipherFinal_ex(cipher, text + length, &length) &&
                   (!encrypts || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, tag));
    EVP_CIPHER_CTX_free(cipher);
    return is_good;
}

void submission_encrypt(const struct encryption_key *key, const Submission *submission, bool keeps_secrets,
                        struct encrypted_submission *out)
{
    *out = (struct encrypted_submission){*submission, *submission->spec};
    out->submission.spec = &out->spec;
    out->spec.n_passed_env = out->spec.n_secret_env = 0;

    PrivateEnv env = PRIVATE_ENV__INIT;
    env.passed_env = submission->spec->passed_env;
    env.n_passed_env = submission->spec->n_passed_env;
    env.secret_env = submission->spec->secret_env;
    env.n_secret_env = keeps_secrets ? submission->spec->n_secret_env : 0;
    struct text whole = {0};
    if (env.n_passed_env + env.n_secret_env > 0) {
        draw(text_extend(&whole, HEADER_BYTES), NONCE_BYTES);
        message_pack(&env, &whole);
        if (!run_cipher(key, message_bytes(&whole), true))
            abort(); /* it has run out of memory */
    }
    out->submission.encrypted_env = (ProtobufCBinaryData){whole.length, (uint8_t *)whole.data};
}

void encrypted_submission_free(struct encrypted_submission *encrypted)
{
    free(encrypted->submission.encrypted_env.data);
}

enum status submission_decrypt(const struct encryption_key *key, Submission *submission, struct error *err)
{
    ProtobufCBinaryData whole = submission->encrypted_env;
    if (whole.len == 0)
        return STATUS_OK;

    PrivateEnv *env =
        whole.len > HEADER_BYTES && run_cipher(key, whole, false)
            ? message_unpack(&private_env__descriptor,
                             (ProtobufCBinaryData){whole.len - HEADER_BYTES, whole.data + HEADER_BYTES})
            : NULL;
    free(whole.data);
    submission->encrypted_env = (ProtobufCBinaryData){0};
    if (!env)
        return error_set(
            err, STATUS_FAILED,
            "the values of its secrets and --env are lost, because the scheduler's " ENCRYPTION_KEY_FILE
            " is not the one that they were stored with");

    for (size_t i = 0; i < env->n_passed_env; i++)
        *MESSAGE_APPEND(submission->spec, passed_env) = string_copy(env->passed_env[i]);
    for (size_t i = 0; i < env->n_secret_env; i++)
        *MESSAGE_APPEND(submission->spec, secret_env) = string_copy(env->secret_env[i]);
    message_free(env);
    return STATUS_OK;
}
