#include "rpc/client/cluster_file.h"

#include "base/file.h"
#include "rpc/job/document.h"

#include <stdlib.h>
#include <string.h>

#define FORMAT_VERSION "1"

enum { MAX_BYTES = 64 << 10 };

static enum status copy_value(const struct node *document, const char *key, char *out, size_t size,
                              struct error *err)
{
    const struct node *node = node_find(document, key);
    if (!node || !node->text || !*node->text || strlen(node->text) >= size)
        return error_set(err, STATUS_INVALID, "its %s is missing or malformed", key);
    memcpy(out, node->text, strlen(node->text) + 1);
    return STATUS_OK;
}

static enum status read_contact(const struct node *document, struct contact *out, struct error *err)
{
    const struct node *version = node_find(document, "version");
    if (version && (!version->text || strcmp(version->text, FORMAT_VERSION) != 0))
        return error_set(err, STATUS_INVALID, "this troupe reads its version " FORMAT_VERSION " only");

    char *host = NULL;
    enum status status = copy_value(document, "address", out->address, sizeof out->address, err);
    if (status == STATUS_OK)
        status = address_split(out->address, &host, &(int){0}, err);
    if (status == STATUS_OK)
        status = copy_value(document, "token", out->token, sizeof out->token, err);
    if (status == STATUS_OK && !token_is_well_formed(out->token))
        status = error_set(err, STATUS_INVALID, "its token is malformed");
    if (status == STATUS_OK)
        status = copy_value(document, "certificate", out->certificate, sizeof out->certificate, err);
    if (status == STATUS_OK && !strstr(out->certificate, "-----END CERTIFICATE-----"))
        status = error_set(err, STATUS_INVALID, "its certificate is cut short");

    const struct node *lease =
        node_find(document, "lease"); /* a Python program gives its tasks such a file */
    out->lease = lease && lease->text ? strtoull(lease->text, NULL, 16) : 0;
    free(host);
    return status;
}

const char *cluster_file_choose(const char *path)
{
    return path ? path : getenv("TROUPE_CLUSTER");
}

enum status cluster_file_read(const char *path, struct contact *out, struct error *err)
{
    path = cluster_file_choose(path);
    if (!path || !*path)
        return error_set(err, STATUS_INVALID,
                         "which cluster? Give --cluster, or set TROUPE_CLUSTER, to the " CLUSTER_FILE_NAME
                         " in the scheduler's --state folder");

    struct text bytes = {0};
    struct diagnostics diagnostics = {.file = path};
    *out = (struct contact){0};
    enum status status = file_read(path, MAX_BYTES, &bytes, err);
    if (status == STATUS_OK) {
        diagnostics.document = document_parse(text_string(&bytes), bytes.length, &diagnostics);
        status = diagnostics.document ? read_contact(diagnostics.document, out, err)
                                      : error_set(err, STATUS_INVALID, "%s", text_string(&diagnostics.lines));
        if (status != STATUS_OK)
            error_prefix(err, "%s is not a usable cluster file", path);
    }
    diagnostics_free(&diagnostics);
    text_free(&bytes);
    return status;
}

enum status cluster_file_write(const char *path, const struct contact *contact, struct error *err)
{
    struct text yaml = {0};
    const char *quote = *contact->address == '[' ? "\"" : "";
    text_printf(&yaml,
                "# Whoever has this file can run code on every node.\nversion: " FORMAT_VERSION
                "\naddress: %s%s%s\ntoken: %s\ncertificate: |\n",
                quote, contact->address, quote, contact->token);
    for (const char *line = contact->certificate; *line; line += *line == '\n') {
        size_t length = strcspn(line, "\n");
        text_printf(&yaml, "  %.*s\n", (int)length, line);
        line += length;
    }

    enum status status = file_replace_private(path, &yaml, err);
    text_free(&yaml);
    return status;
}
