/* HTTP, over libevent: who may ask, and which view answers. */
#include "base/memory.h"
#include "scheduler/dashboard/dashboard.h"
#include "scheduler/dashboard/page.h"
#include "scheduler/dashboard/views.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { IDLE_SECONDS = 30, PATIENCE_MS = 5000, MAX_HEADER_BYTES = 16 << 10, UNAUTHORIZED = 401 };

#define PLAIN "text/plain; charset=utf-8"

struct server {
    struct views views;
    SSL_CTX *tls;
};

struct answer {
    int code;
    const char *type;
    struct text body;
    char nonce[24];
};

/* Whether `path` is `pattern`, where each # stands for a number. */
static bool matches(const char *path, const char *pattern, uint32_t *numbers)
{
    for (; *pattern; pattern++) {
        size_t length = *pattern == '#' ? strspn(path, "0123456789") : *path == *pattern;
        if (length == 0 || length > 9)
            return false;
        if (*pattern == '#')
            *numbers++ = (uint32_t)strtoul(path, NULL, 10);
        path += length;
    }
    return !*path;
}

/* Every value that the query gives that key, decoded. The caller frees them. */
static struct strings query_values(const struct evhttp_uri *uri, const char *key)
{
    struct evkeyvalq fields;
    struct strings values = {0};
    const char *query = evhttp_uri_get_query(uri);
    evhttp_parse_query_str(query ? query : "", &fields);
    for (const struct evkeyval *field = fields.tqh_first; field; field = field->next.tqe_next)
        if (strcmp(field->key, key) == 0)
            strings_add(&values, string_copy(field->value));
    evhttp_clear_headers(&fields);
    return values;
}

/* Empty if it has none. The caller frees it. */
static char *offered_token(struct evhttp_request *request)
{
    static const char scheme[] = "Bearer ";
    const char *header = evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    if (header && strncasecmp(header, scheme, strlen(scheme)) == 0)
        return string_copy(header + strlen(scheme));

    struct strings tokens = query_values(evhttp_request_get_evhttp_uri(request), "token");
    char *token = string_copy(tokens.count > 0 ? tokens.items[0] : "");
    strings_free(&tokens);
    return token;
}

static enum status answer_job(struct views *views, uint32_t job, const struct evhttp_uri *uri,
                              struct text *out, struct error *err)
{
    struct strings series = query_values(uri, "series");
    enum status status = view_job(views, job, &series, out, err);
    strings_free(&series);
    return status;
}

static enum status answer_differences(struct views *views, const struct evhttp_uri *uri, struct text *out,
                                      struct error *err)
{
    struct strings given = query_values(uri, "job");
    uint32_t *jobs = memory_new(given.count + 1, sizeof *jobs);
    enum status status = STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < given.count; i++)
        if (!matches(given.items[i], "#", &jobs[i]))
            status = error_set(err, STATUS_INVALID, "expected a job's number, found %s",
                               format_quoted(given.items[i]).string);
    if (status == STATUS_OK)
        status = view_differences(views, jobs, given.count, out, err);
    free(jobs);
    strings_free(&given);
    return status;
}

static enum status route(struct views *views, const struct evhttp_uri *uri, struct answer *answer,
                         struct error *err)
{
    const char *path = evhttp_uri_get_path(uri) ? evhttp_uri_get_path(uri) : "";
    uint32_t numbers[2] = {0};
    answer->type = "application/json";
    if (matches(path, "/api/cluster", numbers))
        return view_cluster(views, &answer->body, err);
    if (matches(path, "/api/jobs/#", numbers))
        return answer_job(views, numbers[0], uri, &answer->body, err);
    if (matches(path, "/api/differences", numbers))
        return answer_differences(views, uri, &answer->body, err);

    if (matches(path, "/metrics", numbers)) {
        answer->type = "text/plain; version=0.0.4; charset=utf-8";
        return view_metrics(views, &answer->body, err);
    }
    if (matches(path, "/api/jobs/#/logs/#", numbers)) {
        answer->type = PLAIN;
        return view_log(views, numbers[0], numbers[1], &answer->body, err);
    }
    if (!matches(path, "/", numbers))
        return error_set(err, STATUS_FAILED, "there is no such page");
    answer->type = "text/html; charset=utf-8";
    page_write(answer->nonce, &answer->body);
    return STATUS_OK;
}

static void refuse(struct answer *answer, int code, const char *why)
{
    answer->code = code;
    answer->type = PLAIN;
    text_truncate(&answer->body, 0);
    text_printf(&answer->body, "%s\n", why);
}

static void refuse_with_error(struct answer *answer, enum status status, const struct error *err)
{
    if (status == STATUS_FAILED || status == STATUS_INVALID)
        refuse(answer, status == STATUS_FAILED ? HTTP_NOTFOUND : HTTP_BADREQUEST, err->message);
    else
        refuse(answer, HTTP_SERVUNAVAIL, "The scheduler does not answer.");
}

static void send_answer(struct evhttp_request *request, const struct answer *answer)
{
    char *policy =
        string_format("default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%s'; connect-src 'self'; "
                      "img-src data:; base-uri 'none'; frame-ancestors 'none'",
                      answer->nonce, answer->nonce);
    const char *const headers[][2] = {
        {"Content-Type", answer->type},
        {"Content-Security-Policy", policy},
        {"X-Content-Type-Options", "nosniff"},
        {"Referrer-Policy", "no-referrer"},
        {"Cache-Control", "no-store"},
        {"WWW-Authenticate", answer->code == UNAUTHORIZED ? "Bearer" : NULL},
        {"Allow", answer->code == HTTP_BADMETHOD ? "GET, HEAD" : NULL},
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++)
        if (headers[i][1])
            evhttp_add_header(evhttp_request_get_output_headers(request), headers[i][0], headers[i][1]);
    free(policy);

    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add(evhttp_request_get_output_buffer(request), text_string(&answer->body),
                     answer->body.length);
    evhttp_send_reply(request, answer->code, NULL, NULL);
}

static void handle(struct evhttp_request *request, void *context)
{
    struct server *server = context;
    struct error err;
    struct answer answer = {.code = HTTP_OK};
    snprintf(answer.nonce, sizeof answer.nonce, "%016" PRIx64, random_identity());
    const struct evhttp_uri *uri = evhttp_request_get_evhttp_uri(request);

    char *token = offered_token(request);
    enum status status = views_admit(&server->views, token, &err);
    free(token);
    if (status == STATUS_FAILED)
        refuse(
            &answer, UNAUTHORIZED,
            "This needs the link that `troupe dashboard` prints, or the header Authorization: Bearer TOKEN.");
    else if (!(evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)))
        refuse(&answer, HTTP_BADMETHOD, "The dashboard is read-only.");
    else if (status != STATUS_OK || (status = route(&server->views, uri, &answer, &err)) != STATUS_OK)
        refuse_with_error(&answer, status, &err);
    send_answer(request, &answer);
    text_free(&answer.body);
}

/* Given NULL, libevent would go on in plain text. */
static struct bufferevent *accept_tls(struct event_base *base, void *tls)
{
    SSL *session = SSL_new(tls);
    struct bufferevent *connection =
        session ? bufferevent_openssl_socket_new(base, -1, session, BUFFEREVENT_SSL_ACCEPTING,
                                                 BEV_OPT_CLOSE_ON_FREE)
                : NULL;
    if (!connection)
        abort();
    return connection;
}

static SSL_CTX *open_tls(const char *pem)
{
    BIO *text = BIO_new_mem_buf(pem, -1);
    X509 *certificate = PEM_read_bio_X509(text, NULL, NULL, NULL);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(text, NULL, NULL, NULL);
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    if (!tls || !SSL_CTX_set_min_proto_version(tls, TLS1_2_VERSION) ||
        !SSL_CTX_use_certificate(tls, certificate) || !SSL_CTX_use_PrivateKey(tls, key)) {
        SSL_CTX_free(tls);
        tls = NULL;
    }
    EVP_PKEY_free(key);
    X509_free(certificate);
    BIO_free(text);
    return tls;
}

static enum status serve(struct server *server, int listener, struct error *err)
{
    struct event_base *base = event_base_new();
    struct evhttp *http = base ? evhttp_new(base) : NULL;
    if (http && evhttp_accept_socket(http, listener) == 0) {
        evhttp_set_allowed_methods(http, UINT16_MAX); /* so that each gets its 401 */
        evhttp_set_max_headers_size(http, MAX_HEADER_BYTES);
        evhttp_set_max_body_size(http, MAX_HEADER_BYTES);
        evhttp_set_timeout(http, IDLE_SECONDS);
        evhttp_set_bevcb(http, server->tls ? accept_tls : NULL, server->tls);
        evhttp_set_gencb(http, handle, server);
        event_base_dispatch(base);
    }
    if (http)
        evhttp_free(http);
    if (base)
        event_base_free(base);
    return error_set_errno(err, STATUS_FAILED, "serve the dashboard");
}

enum status dashboard_serve(const struct dashboard_settings *settings, struct error *err)
{
    struct server server = {
        .views = {.client = {.contact = settings->contact, .timeout_ms = PATIENCE_MS},
                  .folder = settings->folder},
        .tls = *settings->pem ? open_tls(settings->pem) : NULL,
    };
    if (*settings->pem && !server.tls)
        return error_set(err, STATUS_FAILED, "OpenSSL refuses the dashboard's certificate");

    enum status status = loop_create(&server.views.client.loop, err);
    if (status == STATUS_OK)
        status = serve(&server, settings->listener, err);
    client_close(&server.views.client);
    SSL_CTX_free(server.tls);
    return status;
}
