/* Each worker dials every other, and sends only on the connections that it has dialled. */
#include "worker/elastic/peers.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/network.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SECRET_BYTES = 32, MAX_MESSAGE_BYTES = 1 << 20, MAX_STRANGERS = 64 };
enum { MIN_TIMEOUT_MS = 3000, HEARTBEAT_MS = 250 };

struct peer_address {
    struct sockaddr_storage socket;
    uint8_t secret[SECRET_BYTES]; /* which only the job's workers are told */
};

/* The proof covers the rest, and the message that follows. */
struct header {
    uint8_t proof[SECRET_BYTES];
    uint32_t rank, length;
};

struct peer {
    struct peer_address address;
    int fd;           /* -1 until it is dialled */
    bool has_refused; /* a connection */
    int64_t heard_at; /* 0 if it has not been */
    struct text unsent, received;
};

struct inbound {
    int fd;
    bool is_peer;
    struct text unread;
};

struct peers {
    int listener;
    struct peer_address address;
    int64_t timeout_ms;

    struct peer *all; /* by rank */
    size_t count, rank;
    int64_t began_at, beat_at; /* of the first poll, and the latest heartbeat; 0 before them */
    struct inbound *inbound;   /* oldest first */
    size_t inbound_count;
};

/* Sending */

static void prove(const uint8_t *secret, const char *frame, size_t length, uint8_t *proof)
{
    HMAC(EVP_sha256(), secret, SECRET_BYTES, (const uint8_t *)frame + SECRET_BYTES, length - SECRET_BYTES,
         proof, NULL);
}

/* An empty message is a heartbeat. */
static void queue(const struct peers *peers, struct peer *peer, const struct text *message)
{
    size_t start = peer->unsent.length;
    struct header header = {.rank = (uint32_t)peers->rank, .length = (uint32_t)message->length};
    text_append(&peer->unsent, &header, sizeof header);
    text_append(&peer->unsent, text_string(message), message->length);
    prove(peer->address.secret, peer->unsent.data + start, peer->unsent.length - start,
          (uint8_t *)peer->unsent.data + start);
}

void peers_broadcast(struct peers *peers, const struct text *message)
{
    struct text *own = &peers->all[peers->rank].received;
    text_truncate(own, 0);
    text_append(own, message->data, message->length);
    for (size_t rank = 0; rank < peers->count; rank++)
        if (peers->all[rank].fd >= 0)
            queue(peers, &peers->all[rank], own);
}

static void disconnect(struct peer *peer, int cause)
{
    if (peer->fd >= 0)
        close(peer->fd);
    peer->fd = -1;
    peer->has_refused = cause == ECONNREFUSED;
    text_free(&peer->unsent);
}

static void dial(const struct peers *peers, struct peer *peer)
{
    const struct sockaddr_storage *address = &peer->address.socket;
    peer->fd = socket(address->ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (peer->fd >= 0)
        socket_set_timeout(peer->fd, peers->timeout_ms);
    if (peer->fd < 0 ||
        (connect(peer->fd, (struct sockaddr *)address, sizeof *address) != 0 && errno != EINPROGRESS))
        disconnect(peer, errno);
    else
        queue(peers, peer, &peers->all[peers->rank].received);
}

/* Any peer that may still live is dialled again, if its connection has closed. */
static void send_heartbeats(struct peers *peers)
{
    int64_t now = clock_milliseconds();
    if (now - peers->beat_at < HEARTBEAT_MS)
        return;

    peers->began_at = peers->began_at ? peers->began_at : now;
    peers->beat_at = now;
    for (size_t rank = 0; rank < peers->count; rank++) {
        struct peer *peer = &peers->all[rank];
        if (peer->fd >= 0 && peer->unsent.length == 0)
            queue(peers, peer, &(struct text){0});
        else if (peer->fd < 0 && !peer->has_refused && rank != peers->rank)
            dial(peers, peer);
    }
}

static void serve_outbound(struct peer *peer, short events)
{
    if (events != POLLOUT) {
        int cause = 0;
        getsockopt(peer->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
        disconnect(peer, cause);
        return;
    }

    ssize_t sent = send(peer->fd, peer->unsent.data, peer->unsent.length, MSG_NOSIGNAL);
    if (sent > 0)
        text_consume(&peer->unsent, (size_t)sent);
}

/* Receiving */

/* Returns false if it is not from a peer. */
static bool take_frames(struct peers *peers, struct inbound *inbound)
{
    struct text *unread = &inbound->unread;
    for (struct header header; unread->length >= sizeof header;) {
        memcpy(&header, unread->data, sizeof header);
        size_t length = sizeof header + header.length;
        if (header.length > MAX_MESSAGE_BYTES || header.rank >= peers->count || header.rank == peers->rank)
            return false;
        if (unread->length < length)
            break;

        uint8_t proof[SECRET_BYTES];
        prove(peers->address.secret, unread->data, length, proof);
        if (CRYPTO_memcmp(proof, header.proof, SECRET_BYTES) != 0)
            return false;
        inbound->is_peer = true;
        struct peer *sender = &peers->all[header.rank];
        sender->heard_at = clock_milliseconds();
        if (header.length > 0) {
            text_truncate(&sender->received, 0);
            text_append(&sender->received, unread->data + sizeof header, header.length);
        }
        text_consume(unread, length);
    }
    return true;
}

static bool serve_inbound(struct peers *peers, struct inbound *inbound)
{
    char buffer[16 << 10];
    ssize_t length = recv(inbound->fd, buffer, sizeof buffer, 0);
    if (length <= 0)
        return length < 0 && errno == EAGAIN;
    text_append(&inbound->unread, buffer, (size_t)length);
    return take_frames(peers, inbound);
}

static void close_inbound(struct peers *peers, size_t index)
{
    struct inbound *inbound = &peers->inbound[index];
    close(inbound->fd);
    text_free(&inbound->unread);
    memmove(inbound, inbound + 1, (--peers->inbound_count - index) * sizeof *inbound);
}

static void accept_all(struct peers *peers)
{
    for (int fd; (fd = accept4(peers->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0;) {
        *APPEND(peers->inbound, peers->inbound_count) = (struct inbound){.fd = fd};
        for (size_t i = 0; i < peers->inbound_count && peers->inbound_count > peers->count + MAX_STRANGERS;
             i++)
            if (!peers->inbound[i].is_peer)
                close_inbound(peers, i);
    }
}

/* The whole */

void peers_poll(struct peers *peers, int timeout_ms)
{
    send_heartbeats(peers);
    accept_all(peers);
    size_t total = peers->count + peers->inbound_count;
    struct pollfd *polled = memory_new(total + 1, sizeof *polled), *inbound = polled + peers->count;
    for (size_t rank = 0; rank < peers->count; rank++)
        polled[rank] = (struct pollfd){
            peers->all[rank].fd, .events = peers->all[rank].unsent.length > 0 ? POLLIN | POLLOUT : POLLIN};
    for (size_t i = 0; i < peers->inbound_count; i++)
        inbound[i] = (struct pollfd){peers->inbound[i].fd, .events = POLLIN};
    polled[total] = (struct pollfd){peers->listener, .events = POLLIN};
    poll(polled, total + 1, timeout_ms);

    for (size_t rank = 0; rank < peers->count; rank++)
        if (polled[rank].revents)
            serve_outbound(&peers->all[rank], polled[rank].revents);
    for (size_t i = peers->inbound_count; i-- > 0;)
        if (inbound[i].revents && !serve_inbound(peers, &peers->inbound[i]))
            close_inbound(peers, i);
    free(polled);
}

enum peer_state peers_state(const struct peers *peers, size_t rank)
{
    const struct peer *peer = &peers->all[rank];
    int64_t silent_since = peer->heard_at ? peer->heard_at : peers->began_at;
    if (peer->has_refused)
        return PEER_DEAD;
    if (rank != peers->rank && silent_since && clock_milliseconds() - silent_since > peers->timeout_ms)
        return PEER_UNREACHABLE;

    /* One whose connection has closed may just have died. */
    return rank == peers->rank || (peer->heard_at && peer->fd >= 0) ? PEER_ALIVE : PEER_UNKNOWN;
}

const struct text *peers_received(const struct peers *peers, size_t rank)
{
    return &peers->all[rank].received;
}

void peers_hang_up(struct peers *peers)
{
    for (size_t rank = 0; rank < peers->count; rank++) {
        disconnect(&peers->all[rank], 0);
        text_free(&peers->all[rank].received);
        peers->all[rank].heard_at = 0;
    }
    peers->began_at = peers->beat_at = 0;
    while (peers->inbound_count > 0)
        close_inbound(peers, peers->inbound_count - 1);
}

void peers_set(struct peers *peers, const Members *members, size_t count, size_t own_rank)
{
    peers_hang_up(peers);
    free(peers->all);
    peers->all = memory_new(count, sizeof *peers->all);
    peers->count = count;
    peers->rank = own_rank;
    for (size_t rank = 0; rank < count; rank++) {
        ProtobufCBinaryData address = members->endpoints[rank]->peer_address;
        peers->all[rank] = (struct peer){.fd = -1};
        if (address.len == sizeof(struct peer_address))
            memcpy(&peers->all[rank].address, address.data, address.len);
    }
}

ProtobufCBinaryData peers_address(const struct peers *peers)
{
    struct peer_address *copy = memory_new(1, sizeof *copy);
    *copy = peers->address;
    return (ProtobufCBinaryData){sizeof *copy, (uint8_t *)copy};
}

struct peers *peers_open(const char *host, int64_t timeout_ms)
{
    struct listener listener;
    if (listener_open(host, 0, &listener, &(struct error){0}) != STATUS_OK)
        return NULL;

    struct peers *peers = memory_new(1, sizeof *peers);
    *peers =
        (struct peers){listener.fd, .timeout_ms = timeout_ms > MIN_TIMEOUT_MS ? timeout_ms : MIN_TIMEOUT_MS};
    struct peer_address *own = &peers->address;
    if (getrandom(own->secret, SECRET_BYTES, 0) == SECRET_BYTES &&
        getsockname(listener.fd, (struct sockaddr *)&own->socket, &(socklen_t){sizeof own->socket}) == 0)
        return peers;
    peers_close(peers);
    return NULL;
}

void peers_close(struct peers *peers)
{
    if (!peers)
        return;

    peers_hang_up(peers);
    shutdown(peers->listener, SHUT_RDWR); /* since forked children have it too */
    close(peers->listener);
    free(peers->inbound);
    free(peers->all);
    free(peers);
}
