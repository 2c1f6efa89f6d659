/* There is no timeout here, because a slow peer is not a dead one. The scheduler knows the difference, and
 * tells us to abort. If the network fails, the kernel breaks the connection. */
#include "worker/collective/gloo/mesh.h"

#include "base/clock.h"
#include "base/event_count.h"
#include "base/memory.h"
#include "worker/collective/gloo/handshake.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct transfer {
    int peer;
    short direction; /* POLLOUT or POLLIN */
    char *next;
    size_t left;
    int error; /* the errno of a broken connection */
};

struct mesh {
    size_t world_size;
    struct handshake *handshake;
    int aborted; /* an eventfd */
    const atomic_bool *is_awaited;
    int64_t spin; /* nanoseconds */

    pthread_mutex_t lock; /* held to close the sockets, and by mesh_check to read them */
    int *sockets;         /* by rank; -1 where there is no link */

    struct transfer *transfers; /* oldest first */
    size_t count;
    struct pollfd *polled; /* by rank, and then `aborted` */
};

enum status mesh_listen(const struct group_config *config, struct mesh **out, struct text *address,
                        struct error *err)
{
    size_t world = (size_t)config->world_size;
    struct mesh *mesh = memory_new(1, sizeof *mesh);
    *mesh = (struct mesh){
        .world_size = world,
        .is_awaited = config->is_awaited,
        .spin = event_count_spin_time(config->node_threads),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .sockets = memory_new(world, sizeof *mesh->sockets),
        .polled = memory_new(world + 1, sizeof *mesh->polled),
    };
    for (size_t peer = 0; peer < world; peer++)
        mesh->sockets[peer] = -1;

    mesh->aborted = eventfd(0, EFD_CLOEXEC);
    enum status status = mesh->aborted < 0 ? error_set_errno(err, STATUS_FAILED, "make an eventfd")
                                           : handshake_listen(config, &mesh->handshake, address, err);
    if (status != STATUS_OK) {
        mesh_destroy(mesh);
        return status;
    }

    mesh->polled[world] = (struct pollfd){mesh->aborted, POLLIN, 0};
    *out = mesh;
    return STATUS_OK;
}

static void close_sockets(struct mesh *mesh)
{
    pthread_mutex_lock(&mesh->lock);
    for (size_t peer = 0; peer < mesh->world_size; peer++) {
        if (mesh->sockets[peer] >= 0)
            close(mesh->sockets[peer]);
        mesh->sockets[peer] = -1;
    }
    pthread_mutex_unlock(&mesh->lock);
}

static enum status take_sockets(struct mesh *mesh, enum status linked)
{
    pthread_mutex_lock(&mesh->lock);
    for (size_t peer = 0; peer < mesh->world_size; peer++) {
        int socket = handshake_take(mesh->handshake, (int)peer);
        if (socket >= 0) {
            mesh->sockets[peer] = socket;
            setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        }
    }
    pthread_mutex_unlock(&mesh->lock);

    if (linked != STATUS_OK)
        close_sockets(mesh);
    return linked;
}

enum status mesh_connect(struct mesh *mesh, struct address *addresses, const bool *is_needed,
                         struct error *err)
{
    return take_sockets(mesh, handshake_connect(mesh->handshake, addresses, is_needed, err));
}

enum status mesh_link(struct mesh *mesh, int one, int other, struct error *err)
{
    bool are_linked =
        (one == NOBODY || mesh->sockets[one] >= 0) && (other == NOBODY || mesh->sockets[other] >= 0);
    return are_linked ? STATUS_OK
                      : take_sockets(mesh, handshake_link(mesh->handshake, (int[]){one, other}, 2, err));
}

void mesh_destroy(struct mesh *mesh)
{
    if (!mesh)
        return;

    close_sockets(mesh);
    handshake_destroy(mesh->handshake);
    if (mesh->aborted >= 0)
        close(mesh->aborted);
    free(mesh->polled);
    free(mesh->transfers);
    free(mesh->sockets);
    free(mesh);
}

void mesh_abort(struct mesh *mesh)
{
    eventfd_write(mesh->aborted, 1);
    handshake_abort(mesh->handshake);
}

enum status mesh_check(struct mesh *mesh, struct error *err)
{
    enum status status = STATUS_OK;
    pthread_mutex_lock(&mesh->lock);
    for (size_t peer = 0; status == STATUS_OK && peer < mesh->world_size; peer++)
        if (poll(&(struct pollfd){mesh->sockets[peer], POLLRDHUP, 0}, 1, 0) > 0)
            status = error_set(err, STATUS_BROKEN, "lost rank %zu: its connection has closed", peer);
    pthread_mutex_unlock(&mesh->lock);
    return status;
}

void mesh_send(struct mesh *mesh, int peer, const void *buffer, size_t bytes)
{
    *APPEND(mesh->transfers, mesh->count) = (struct transfer){peer, POLLOUT, (char *)buffer, .left = bytes};
}

void mesh_receive(struct mesh *mesh, int peer, void *buffer, size_t bytes)
{
    *APPEND(mesh->transfers, mesh->count) = (struct transfer){peer, POLLIN, buffer, .left = bytes};
}

size_t mesh_pending(const struct mesh *mesh)
{
    return mesh->count;
}

/* Moves as much as the socket takes or has. Returns the errno of a broken connection, or 0. */
static int move(int socket, struct transfer *transfer)
{
    ssize_t moved = transfer->direction == POLLOUT
                        ? send(socket, transfer->next, transfer->left, MSG_DONTWAIT | MSG_NOSIGNAL)
                        : recv(socket, transfer->next, transfer->left, MSG_DONTWAIT);
    if (moved <= 0)
        return moved == 0 ? ECONNRESET : errno == EAGAIN ? 0 : errno;

    transfer->next += moved;
    transfer->left -= (size_t)moved;
    return 0;
}

/* Advances the transfers of the peers that were found ready, or of all, and notes what to poll for next. A
 * send that fails stops no receive, since what a peer sent before it closed is still good. */
static void advance(struct mesh *mesh, bool tries_all)
{
    for (size_t peer = 0; peer < mesh->world_size; peer++) {
        mesh->polled[peer].fd = -1;
        mesh->polled[peer].events = 0;
    }

    for (struct transfer *transfer = mesh->transfers; transfer < mesh->transfers + mesh->count; transfer++) {
        struct pollfd *polled = &mesh->polled[transfer->peer];
        bool is_behind_another = polled->events & transfer->direction;
        if (transfer->left == 0 || is_behind_another)
            continue;

        if (!transfer->error && (tries_all || polled->revents))
            transfer->error = move(mesh->sockets[transfer->peer], transfer);
        if (transfer->left > 0)
            polled->events = (short)(polled->events | transfer->direction);
        if (transfer->left > 0 && !transfer->error)
            polled->fd = mesh->sockets[transfer->peer];
    }
}

/* A core that has gone idle is slow to wake. But until the training thread waits, it needs the core itself.
 */
static int poll_sockets(struct mesh *mesh)
{
    for (int64_t until = clock_nanoseconds() + mesh->spin;
         *mesh->is_awaited && clock_nanoseconds() < until;) {
        int ready = poll(mesh->polled, mesh->world_size + 1, 0);
        if (ready != 0)
            return ready;
        sched_yield();
    }
    return poll(mesh->polled, mesh->world_size + 1, -1);
}

/* A failure counts only once its transfer is the oldest, so that what the earlier ones bring can explain it.
 */
static enum status await_transfers(struct mesh *mesh, size_t count, struct error *err)
{
    advance(mesh, true);
    for (size_t done = 0; done < count;) {
        const struct transfer *oldest = &mesh->transfers[done];
        if (oldest->left == 0) {
            done++;
            continue;
        }
        if (oldest->error)
            return error_set(err, STATUS_BROKEN, "lost rank %d: %s", oldest->peer, strerror(oldest->error));

        if (poll_sockets(mesh) < 0 && errno != EINTR)
            return error_set_errno(err, STATUS_BROKEN, "wait for rank %d", oldest->peer);
        if (mesh->polled[mesh->world_size].revents)
            return error_set(err, STATUS_BROKEN, "the job was stopped");
        advance(mesh, false);
    }
    return STATUS_OK;
}

enum status mesh_wait(struct mesh *mesh, size_t count, struct error *err)
{
    if (count == 0)
        return STATUS_OK;

    enum status status = await_transfers(mesh, count, err);
    if (status != STATUS_OK) {
        close_sockets(mesh);
        return status;
    }

    mesh->count -= count;
    memmove(mesh->transfers, mesh->transfers + count, mesh->count * sizeof *mesh->transfers);
    return STATUS_OK;
}
