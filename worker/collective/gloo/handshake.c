#include "worker/collective/gloo/handshake.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/network.h"

#include <errno.h>
#include <netdb.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

enum { MIN_CONNECT_MS = 2500, SECRET_BYTES = 32, MAX_UNAUTHENTICATED = 256 };

struct endpoint {
    struct sockaddr_storage socket;
    uint8_t secret[SECRET_BYTES];
    uint64_t needs_all; /* see handshake_connect */
};

struct peer {
    struct endpoint endpoint;
    char *host; /* may be NULL */
    bool is_needed, is_linked;
    int socket; /* until it is taken; otherwise -1 */
};

static atomic_bool has_link_failed; /* in this process, since it last connected to all */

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

    /* From handshake_connect on. */
    struct peer *peers; /* by rank */
    int missing, linked;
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
    struct endpoint ours = {.needs_all = has_link_failed};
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

/* The proof is valid for that one pair and direction, and reveals no secret. */
static struct hello hello_between(const struct handshake *handshake, int from, int to)
{
    struct hello hello = {.rank = from};
    const struct endpoint *sender = &handshake->peers[from].endpoint,
                          *receiver = &handshake->peers[to].endpoint;
    HMAC(EVP_sha256(), receiver->secret, SECRET_BYTES, sender->secret, SECRET_BYTES, hello.proof, NULL);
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
    if (!is_awaited || handshake->peers[peer].is_linked)
        return false;
    struct hello expected = hello_between(handshake, peer, handshake->rank);
    return CRYPTO_memcmp(expected.proof, connection->received.proof, SECRET_BYTES) == 0;
}

static enum status unreachable(const struct handshake *handshake, int peer, int cause, struct error *err)
{
    const char *here = handshake->peers[handshake->rank].host, *there = handshake->peers[peer].host;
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
    struct endpoint theirs = handshake->peers[peer].endpoint;
    int fd = socket(theirs.socket.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0)
        socket_set_timeout(fd, handshake->timeout_ms); /* which also limits the connect */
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
    struct peer *peer = &handshake->peers[connection->received.rank];
    peer->socket = connection->fd;
    peer->is_linked = true;
    handshake->missing -= peer->is_needed;
    handshake->linked++;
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

static bool is_missing(const struct handshake *handshake, int peer)
{
    return handshake->peers[peer].is_needed && !handshake->peers[peer].is_linked;
}

static int first_missing(const struct handshake *handshake)
{
    int peer = 0;
    while (!is_missing(handshake, peer))
        peer++;
    return peer;
}

/* All ranks begin at about the same time, and the first to give up has the others aborted. So one that is
 * aborted late in its wait has failed to reach its peers too. */
static enum status await_peers(struct handshake *handshake, struct address *addresses, struct error *err)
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
        addresses[peer].is_unreachable = is_missing(handshake, peer);
    return handshake->failure ? unreachable(handshake, handshake->failed_peer, handshake->failure, err)
                              : unreachable(handshake, first_missing(handshake), ETIMEDOUT, err);
}

static void need(struct handshake *handshake, int rank)
{
    if (rank == NOBODY || rank == handshake->rank)
        return;
    struct peer *peer = &handshake->peers[rank];
    if (peer->is_needed || peer->is_linked)
        return;

    peer->is_needed = true;
    handshake->missing++;
    if (rank < handshake->rank)
        dial(handshake, rank);
}

static void stop_listening(struct handshake *handshake)
{
    if (handshake->listener >= 0)
        close(handshake->listener);
    handshake->listener = -1;
    while (handshake->pending_count > 0)
        close(handshake->pending[--handshake->pending_count].fd);
}

static enum status finish(struct handshake *handshake, enum status status)
{
    if (status != STATUS_OK || handshake->linked == handshake->world_size - 1)
        stop_listening(handshake);
    return status;
}

enum status handshake_connect(struct handshake *handshake, struct address *addresses, const bool *is_needed,
                              struct error *err)
{
    bool needs_all = false;
    handshake->peers = memory_new((size_t)handshake->world_size, sizeof *handshake->peers);
    for (int rank = 0; rank < handshake->world_size; rank++) {
        struct peer *peer = &handshake->peers[rank];
        *peer = (struct peer){.host = addresses[rank].host ? string_copy(addresses[rank].host) : NULL,
                              .socket = -1};
        if (addresses[rank].size >= sizeof peer->endpoint)
            memcpy(&peer->endpoint, addresses[rank].bytes, sizeof peer->endpoint);
        needs_all |= peer->endpoint.needs_all != 0;
    }

    for (int rank = 0; rank < handshake->world_size; rank++)
        if (needs_all || is_needed[rank])
            need(handshake, rank);
    enum status status = await_peers(handshake, addresses, err);
    if (status == STATUS_OK && needs_all)
        has_link_failed = false;
    return finish(handshake, status);
}

enum status handshake_link(struct handshake *handshake, const int *peers, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        need(handshake, peers[i]);

    enum status status = STATUS_OK;
    while (status == STATUS_OK && handshake->missing > 0 && !handshake->failure)
        status = poll_once(handshake, -1, err);
    if (status == STATUS_OK && handshake->failure) {
        has_link_failed = true;
        status = unreachable(handshake, handshake->failed_peer, handshake->failure, err);
    }
    return finish(handshake, status);
}

int handshake_take(struct handshake *handshake, int peer)
{
    int socket = handshake->peers[peer].socket;
    handshake->peers[peer].socket = -1;
    return socket;
}

void handshake_abort(struct handshake *handshake)
{
    eventfd_write(handshake->aborted, 1);
}

void handshake_destroy(struct handshake *handshake)
{
    if (!handshake)
        return;
    stop_listening(handshake);
    if (handshake->aborted >= 0)
        close(handshake->aborted);
    for (int peer = 0; handshake->peers && peer < handshake->world_size; peer++)
        free(handshake->peers[peer].host);
    free(handshake->peers);
    free(handshake->pending);
    free(handshake);
}
