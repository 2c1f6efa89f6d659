#include "rpc/transport/credentials.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

enum { DAY = 24 * 60 * 60, VALID_DAYS = 20 * 365, SKEW_DAYS = 365 /* of other machines' clocks */ };

static bool describe_subject(X509 *certificate)
{
    X509_NAME *name = X509_get_subject_name(certificate);
    X509_EXTENSION *names = X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "DNS:" CERTIFICATE_NAME);
    bool good = names && X509_add_ext(certificate, names, -1) &&
                X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const unsigned char *)CERTIFICATE_NAME,
                                           -1, -1, 0) &&
                X509_set_issuer_name(certificate, name);
    X509_EXTENSION_free(names);
    return good;
}

enum status credentials_create(struct credentials *out, struct error *err)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    BIO *pem = BIO_new(BIO_s_mem());
    bool good = key && certificate && pem && X509_set_version(certificate, X509_VERSION_3) &&
                ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), random_identity()) &&
                X509_gmtime_adj(X509_getm_notBefore(certificate), -(long)SKEW_DAYS * DAY) &&
                X509_gmtime_adj(X509_getm_notAfter(certificate), (long)VALID_DAYS * DAY) &&
                describe_subject(certificate) && X509_set_pubkey(certificate, key) &&
                X509_sign(certificate, key, EVP_sha256()) && PEM_write_bio_X509(pem, certificate) &&
                BIO_read(pem, out->certificate, sizeof out->certificate - 1) > 0 &&
                PEM_write_bio_PrivateKey(pem, key, NULL, NULL, 0, NULL, NULL) &&
                BIO_read(pem, out->key, sizeof out->key - 1) > 0;
    BIO_free(pem);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return good ? STATUS_OK : error_set(err, STATUS_FAILED, "OpenSSL could not make a certificate");
}
