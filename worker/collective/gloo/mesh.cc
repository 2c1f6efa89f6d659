/* Only Gloo's transport is used, and only its unbound buffers, whose waits can be aborted one by one.
 * Its algorithms hide their buffers, and its rendezvous would wait on a store of its own. Its pairs take
 * whoever connects first, so they are given connections that handshake.c has made. */
#include "worker/collective/gloo/mesh.h"

extern "C" {
#include "worker/collective/gloo/handshake.h"
}

#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>

#include <deque>
#include <exception>
#include <fcntl.h>
#include <mutex>
#include <pthread.h>
#include <sched.h>
#include <string>
#include <unistd.h>
#include <utility>
#include <vector>

namespace transport = gloo::transport;

namespace
{

/* A slow peer is not a dead one. The scheduler knows the difference, and tells us to abort. If the network
 * fails, the kernel breaks the connection. */
constexpr std::chrono::hours transfer_timeout(24 * 365);

struct transfer {
    std::unique_ptr<transport::UnboundBuffer> buffer;
    int peer;
    bool is_send;
};

/* Gloo's I/O thread inherits this policy. Under the usual one it preempts the thread that holds the
 * lock that it is about to want, which takes a small all-reduce from 0.3 ms to 4 at the 90th percentile. */
class batch_scheduling
{
public:
    batch_scheduling()
    {
        pthread_getschedparam(pthread_self(), &policy, &parameters);
        if (policy == SCHED_OTHER)
            pthread_setschedparam(pthread_self(), SCHED_BATCH, &parameters);
    }

    ~batch_scheduling()
    {
        pthread_setschedparam(pthread_self(), policy, &parameters);
    }

private:
    int policy = SCHED_OTHER;
    sched_param parameters{};
};

/* Reaches the protected members of a pair that Gloo has made. */
struct pair_internals : transport::tcp::Pair {
    /* Puts a copy of the socket in the place of the pair's listener, which has been open on loopback for some
     * microseconds. False if another process connected to it first. */
    static bool adopt(transport::Pair &generic, int socket)
    {
        auto &pair = static_cast<transport::tcp::Pair &>(generic);
        std::lock_guard<std::mutex> guard(pair.*&pair_internals::m_);
        if (pair.*&pair_internals::state_ != LISTENING)
            return false;

        int &fd = pair.*&pair_internals::fd_;
        dup3(socket, fd, O_CLOEXEC);
        try {
            (pair.*&pair_internals::handleConnected)();
        } catch (const std::exception &) {
            /* The connection was reset before Gloo began to watch it. An open pair's destructor would fail to
             * stop watching it, and terminate the process. */
            ::close(std::exchange(fd, -1));
            pair.*&pair_internals::state_ = CLOSED;
            throw;
        }
        return true;
    }

    static bool is_closed(transport::Pair &generic)
    {
        auto &pair = static_cast<transport::tcp::Pair &>(generic);
        std::lock_guard<std::mutex> guard(pair.*&pair_internals::m_);
        return pair.*&pair_internals::state_ == CLOSED;
    }
};

} // namespace

struct mesh {
    int rank = 0, world_size = 0;
    std::unique_ptr<handshake, decltype(&handshake_destroy)> connector{nullptr, handshake_destroy};
    std::shared_ptr<transport::Device> device;
    std::string failure; /* of a transfer that could not start */

    std::mutex lock; /* held to change what follows, and by mesh_abort to read it */
    std::shared_ptr<transport::Context> context;
    std::deque<transfer> transfers;
    bool is_aborted = false;
};

/* After any error Gloo's context is unusable, and must be destroyed on the thread that uses it. */
static status fail_all(mesh *mesh, const std::string &why, struct error *err)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->transfers.clear();
    mesh->context.reset();
    return error_set(err, STATUS_BROKEN, "%s", mesh->is_aborted ? "the job was stopped" : why.c_str());
}

static std::string lost(int peer, const std::exception &problem)
{
    return "lost rank " + std::to_string(peer) + ": " + problem.what();
}

status mesh_listen(const group_config *config, mesh **out, struct text *address, struct error *err)
{
    handshake *connector = nullptr;
    if (status failure = handshake_listen(config, &connector, address, err))
        return failure;

    try {
        auto created = std::make_unique<mesh>();
        created->rank = config->rank;
        created->world_size = config->world_size;
        created->connector.reset(connector);
        {
            batch_scheduling batch;
            created->device = transport::tcp::CreateDevice(transport::tcp::attr("127.0.0.1"));
        }
        created->context = created->device->createContext(created->rank, created->world_size);
        created->context->setTimeout(transfer_timeout); /* which Gloo leaves uninitialised */
        *out = created.release();
        return STATUS_OK;
    } catch (const std::exception &problem) {
        return error_set(err, STATUS_FAILED, "start Gloo: %s", problem.what());
    }
}

status mesh_connect(mesh *mesh, address *addresses, struct error *err)
{
    std::vector<int> sockets(mesh->world_size);
    if (handshake_connect(mesh->connector.get(), addresses, sockets.data(), err) != STATUS_OK)
        return fail_all(mesh, std::string(err->message), err);

    std::string failure;
    for (int peer = 0; peer < mesh->world_size; peer++) {
        if (peer == mesh->rank)
            continue;
        try {
            while (!pair_internals::adopt(*mesh->context->createPair(peer), sockets[peer]))
                continue;
        } catch (const std::exception &problem) {
            failure = lost(peer, problem);
        }
        close(sockets[peer]);
    }
    return failure.empty() ? STATUS_OK : fail_all(mesh, failure, err);
}

void mesh_destroy(mesh *mesh)
{
    delete mesh;
}

void mesh_abort(mesh *mesh)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->is_aborted = true;
    for (auto &pending : mesh->transfers) {
        pending.buffer->abortWaitSend();
        pending.buffer->abortWaitRecv();
    }
    handshake_abort(mesh->connector.get());
}

status mesh_check(mesh *mesh, struct error *err)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    for (int peer = 0; mesh->context && peer < mesh->world_size; peer++)
        if (peer != mesh->rank && pair_internals::is_closed(*mesh->context->getPair(peer)))
            return error_set(err, STATUS_BROKEN, "lost rank %d: its connection has closed", peer);
    return STATUS_OK;
}

static void start(mesh *mesh, int peer, bool is_send, uint64_t tag, void *buffer, size_t bytes)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    if (mesh->is_aborted || !mesh->context)
        mesh->failure = "the group is broken";
    if (!mesh->failure.empty())
        return;

    try {
        mesh->transfers.push_back({mesh->context->createUnboundBuffer(buffer, bytes), peer, is_send});
        if (is_send)
            mesh->transfers.back().buffer->send(peer, tag);
        else
            mesh->transfers.back().buffer->recv(peer, tag);
    } catch (const std::exception &problem) {
        mesh->failure = lost(peer, problem);
    }
}

void mesh_send(mesh *mesh, int peer, uint64_t tag, const void *buffer, size_t bytes)
{
    start(mesh, peer, true, tag, const_cast<void *>(buffer), bytes);
}

void mesh_receive(mesh *mesh, int peer, uint64_t tag, void *buffer, size_t bytes)
{
    start(mesh, peer, false, tag, buffer, bytes);
}

size_t mesh_pending(const mesh *mesh)
{
    return mesh->transfers.size();
}

status mesh_wait(mesh *mesh, size_t count, struct error *err)
{
    if (!mesh->failure.empty())
        return fail_all(mesh, mesh->failure, err);

    for (; count > 0; count--) {
        const transfer &oldest = mesh->transfers.front();
        try {
            if (!(oldest.is_send ? oldest.buffer->waitSend(transfer_timeout)
                                 : oldest.buffer->waitRecv(transfer_timeout)))
                return fail_all(mesh, "", err);
        } catch (const std::exception &problem) {
            return fail_all(mesh, lost(oldest.peer, problem), err);
        }

        std::lock_guard<std::mutex> guard(mesh->lock);
        mesh->transfers.pop_front();
    }
    return STATUS_OK;
}

void mesh_cancel_all(mesh *mesh)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->transfers.clear();
}
