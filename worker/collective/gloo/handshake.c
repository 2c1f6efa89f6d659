#include "worker/collective/gloo/handshake.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/network.h"

#include <errno.h>
#include <netdb.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

enum { MIN_CONNECT_MS = 2500, SECRET_BYTES = 32, MAX_UNAUTHENTICATED = 256 };

struct endpoint {
    struct sockaddr_storage socket;
    uint8_t secret[SECRET_BYTES];
};

struct hello {
    int32_t rank;
    uint8_t proof[SECRET_BYTES];
};

/* A connection that is not authenticated yet. */
struct connection {
    int fd;
    int peer; /* that we dialled; NOBODY if it was accepted */
    bool is_dialling;
    struct hello received;
    size_t received_bytes;
};

struct handshake {
    int rank, world_size;
    int listener, aborted;
    int64_t timeout_ms;

    /* Only during handshake_connect. */
    struct address *addresses;
    int *sockets, missing;
    int failed_peer, failure;   /* the first that could not be dialled, and the errno; or 0 */
    struct connection *pending; /* oldest first */
    size_t pending_count;
};

enum status handshake_listen(const struct group_config *config, struct handshake **out, struct text *address,
                             struct error *err)
{
    struct listener listener;
    if (listener_open(config->host, 0, &listener, err) != STATUS_OK) {
        error_prefix(err, "rank %d could not reach rank %d at %s, where it cannot even listen",
                     (config->rank + 1) % config->world_size, config->rank, config->host);
        error_advise(err, "its node's --advertise must be an address of that machine");
        return STATUS_FAILED;
    }

    struct handshake *handshake = memory_new(1, sizeof *handshake);
    *handshake = (struct handshake){config->rank, config->world_size, listener.fd, eventfd(0, EFD_CLOEXEC),
                                    .timeout_ms = config->timeout_ms};
    struct endpoint ours = {0};
    if (handshake->aborted < 0 || getrandom(ours.secret, SECRET_BYTES, 0) != SECRET_BYTES ||
        getsockname(listener.fd, (struct sockaddr *)&ours.socket, &(socklen_t){sizeof ours.socket}) != 0) {
        error_format_errno(err, "listen for the other ranks");
        handshake_destroy(handshake);
        return STATUS_FAILED;
    }

    text_append(address, &ours, sizeof ours);
    *out = handshake;
    return STATUS_OK;
}

static struct endpoint endpoint_of(const struct handshake *handshake, int rank)
{
    struct endpoint endpoint = {0};
    if (handshake->addresses[rank].size == sizeof endpoint)
        memcpy(&endpoint, handshake->addresses[rank].bytes, sizeof endpoint);
    return endpoint;
}

/* The proof is valid for that one pair and direction, and reveals no secret. */
static struct hello hello_between(const struct handshake *handshake, int from, int to)
{
    struct hello hello = {.rank = from};
    struct endpoint sender = endpoint_of(handshake, from), receiver = endpoint_of(handshake, to);
    HMAC(EVP_sha256(), receiver.secret, SECRET_BYTES, sender.secret, SECRET_BYTES, hello.proof, NULL);
    return hello;
}

static bool send_hello(const struct handshake *handshake, int fd, int peer)
{
    struct hello hello = hello_between(handshake, handshake->rank, peer);
    return send(fd, &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello;
}

static bool is_authentic(const struct handshake *handshake, const struct connection *connection)
{
    int peer = connection->received.rank;
    bool is_awaited = connection->peer != NOBODY ? peer == connection->peer
                                                 : peer > handshake->rank && peer < handshake->world_size;
    if (!is_awaited || handshake->sockets[peer] >= 0)
        return false;
    struct hello expected = hello_between(handshake, peer, handshake->rank);
    return CRYPTO_memcmp(expected.proof, connection->received.proof, SECRET_BYTES) == 0;
}

static enum status unreachable(const struct handshake *handshake, int peer, int cause, struct error *err)
{
    const char *here = handshake->addresses[handshake->rank].host, *there = handshake->addresses[peer].host;
    return error_set(err, STATUS_BROKEN,
                     "rank %d%s%s and rank %d%s%s cannot connect (%s); "
                     "each node's --advertise must be an address that the other nodes can reach",
                     handshake->rank, here ? " at " : "", here ? here : "", peer, there ? " at " : "",
                     there ? there : "", strerror(cause));
}

/* The other peers are still tried, so that the scheduler learns exactly who cannot reach whom. If this one
 * has died, the scheduler aborts the wait. */
static void note_failure(struct handshake *handshake, int peer, int cause)
{
    if (!handshake->failure) {
        handshake->failed_peer = peer;
        handshake->failure = cause;
    }
}

static void dial(struct handshake *handshake, int peer)
{
    struct endpoint theirs = endpoint_of(handshake, peer);
    int fd = socket(theirs.socket.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 &&
        (connect(fd, (struct sockaddr *)&theirs.socket, sizeof theirs.socket) == 0 || errno == EINPROGRESS)) {
        *APPEND(handshake->pending, handshake->pending_count) =
            (struct connection){fd, peer, .is_dialling = true};
        return;
    }

    note_failure(handshake, peer, errno);
    if (fd >= 0)
        close(fd);
}

/* Takes the connection a step further. Returns an errno if the connection is unusable. */
static int advance(struct handshake *handshake, struct connection *connection)
{
    if (connection->is_dialling) { /* a failure to connect comes out here */
        connection->is_dialling = false;
        return send_hello(handshake, connection->fd, connection->peer) ? 0 : errno;
    }

    ssize_t length = read(connection->fd, (char *)&connection->received + connection->received_bytes,
                          sizeof connection->received - connection->received_bytes);
    if (length <= 0)
        return length == 0 ? ECONNRESET : errno == EAGAIN ? 0 : errno;
    connection->received_bytes += (size_t)length;
    if (connection->received_bytes < sizeof connection->received)
        return 0;

    if (!is_authentic(handshake, connection))
        return EPROTO;
    if (connection->peer == NOBODY && !send_hello(handshake, connection->fd, connection->received.rank))
        return errno;
    socket_set_timeout(connection->fd, handshake->timeout_ms);
    handshake->sockets[connection->received.rank] = connection->fd;
    handshake->missing--;
    connection->fd = -1;
    return 0;
}

/* A real peer sends its hello as soon as it has connected, so when there are too many silent connections the
 * oldest are closed. */
static void prune(struct handshake *handshake)
{
    size_t kept = 0, most = (size_t)handshake->world_size + MAX_UNAUTHENTICATED;
    for (size_t i = 0; i < handshake->pending_count; i++) {
        struct connection *connection = &handshake->pending[i];
        if (connection->fd >= 0 && connection->peer == NOBODY && kept + handshake->pending_count - i > most)
            close(connection->fd);
        else if (connection->fd >= 0)
            handshake->pending[kept++] = *connection;
    }
    handshake->pending_count = kept;
}

static enum status poll_once(struct handshake *handshake, int timeout_ms, struct error *err)
{
    size_t count = handshake->pending_count;
    struct pollfd *polled = memory_new(count + 2, sizeof *polled);
    for (size_t i = 0; i < count; i++)
        polled[i] = (struct pollfd){handshake->pending[i].fd,
                                    .events = handshake->pending[i].is_dialling ? POLLOUT : POLLIN};
    polled[count] = (struct pollfd){handshake->listener, .events = POLLIN};
    polled[count + 1] = (struct pollfd){handshake->aborted, .events = POLLIN};
    poll(polled, count + 2, timeout_ms);

    enum status status =
        polled[count + 1].revents ? error_set(err, STATUS_BROKEN, "the job was stopped") : STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < count; i++) {
        struct connection *connection = &handshake->pending[i];
        int cause = polled[i].revents ? advance(handshake, connection) : 0;
        if (cause && connection->peer != NOBODY)
            note_failure(handshake, connection->peer, cause);
        if (cause) {
            close(connection->fd);
            connection->fd = -1;
        }
    }

    int fd =
        polled[count].revents ? accept4(handshake->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK) : -1;
    if (fd >= 0)
        *APPEND(handshake->pending, handshake->pending_count) = (struct connection){fd, .peer = NOBODY};
    prune(handshake);
    free(polled);
    return status;
}

static int first_missing(const struct handshake *handshake)
{
    int peer = 0;
    while (peer == handshake->rank || handshake->sockets[peer] >= 0)
        peer++;
    return peer;
}

/* All ranks begin at about the same time, and the first to give up has the others aborted. So one that is
 * aborted late in its wait has failed to reach its peers too. */
static enum status await_peers(struct handshake *handshake, struct error *err)
{
    int64_t limit = handshake->timeout_ms > MIN_CONNECT_MS ? handshake->timeout_ms : MIN_CONNECT_MS,
            waited = 0;
    enum status status = STATUS_OK;
    for (int64_t began = clock_milliseconds();
         status == STATUS_OK && handshake->missing > 0 && waited < limit;
         waited = clock_milliseconds() - began)
        status = poll_once(handshake, (int)(limit - waited), err);
    if (handshake->missing == 0 || waited < limit / 2)
        return status;

    for (int peer = 0; peer < handshake->world_size; peer++)
        handshake->addresses[peer].is_unreachable = peer != handshake->rank && handshake->sockets[peer] < 0;
    return handshake->failure ? unreachable(handshake, handshake->failed_peer, handshake->failure, err)
                              : unreachable(handshake, first_missing(handshake), ETIMEDOUT, err);
}

enum status handshake_connect(struct handshake *handshake, struct address *addresses, int *sockets,
                              struct error *err)
{
    handshake->addresses = addresses;
    handshake->sockets = sockets;
    handshake->missing = handshake->world_size - 1;
    for (int peer = 0; peer < handshake->world_size; peer++)
        sockets[peer] = -1;

    for (int peer = 0; peer < handshake->rank; peer++)
        dial(handshake, peer);
    enum status status = await_peers(handshake, err);

    close(handshake->listener);
    handshake->listener = -1;
    while (handshake->pending_count > 0)
        close(handshake->pending[--handshake->pending_count].fd);
    for (int peer = 0; status != STATUS_OK && peer < handshake->world_size; peer++) {
        if (sockets[peer] >= 0)
            close(sockets[peer]);
        sockets[peer] = -1;
    }
    return status;
}

void handshake_abort(struct handshake *handshake)
{
    eventfd_write(handshake->aborted, 1);
}

void handshake_destroy(struct handshake *handshake)
{
    if (!handshake)
        return;
    if (handshake->listener >= 0)
        close(handshake->listener);
    if (handshake->aborted >= 0)
        close(handshake->aborted);
    free(handshake->pending);
    free(handshake);
}
