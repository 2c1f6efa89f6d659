/* Only Gloo's transport is used, and only its unbound buffers, whose waits can be aborted one by one.
 * Its algorithms hide their buffers, and its rendezvous would wait on a store of its own. */
#include "worker/collective/gloo/mesh.h"

#include <gloo/transport/tcp/device.h>

#include <deque>
#include <exception>
#include <mutex>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <stdexcept>
#include <string>
#include <vector>

namespace transport = gloo::transport;

namespace
{

/* Gloo waits five times this for a connection. */
constexpr std::chrono::seconds connect_timeout(6);

/* A slow peer is not a dead one. The scheduler knows the difference, and has us abort. */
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

/* An address has an entry for each rank: a length, then Gloo's bytes without their trailing zeros.
 * Those begin with a sockaddr_storage, whose unused part Gloo leaves as it found it on the stack. */
void append_entry(std::vector<char> bytes, struct text *out)
{
    for (size_t i = sizeof(sockaddr_in6); i < sizeof(sockaddr_storage) && i < bytes.size(); i++)
        bytes[i] = 0;
    while (!bytes.empty() && bytes.back() == 0)
        bytes.pop_back();
    bytes.insert(bytes.begin(), static_cast<char>(bytes.size()));
    text_append(out, bytes.data(), bytes.size());
}

std::vector<char> read_entry(const address &from, int index, size_t full_size)
{
    const auto *bytes = static_cast<const unsigned char *>(from.bytes);
    size_t at = 0;
    for (; index > 0 && at < from.size; index--)
        at += 1U + bytes[at];
    if (at >= from.size || bytes[at] >= from.size - at)
        throw std::runtime_error("its address is malformed");

    std::vector<char> entry(bytes + at + 1, bytes + at + 1 + bytes[at]);
    entry.resize(full_size);
    return entry;
}

} // namespace

struct mesh {
    int rank = 0, world_size = 0;
    std::shared_ptr<transport::Device> device;
    std::string failure; /* of a transfer that could not start */

    std::mutex lock; /* held to change what follows, and by mesh_abort to read it */
    std::shared_ptr<transport::Context> context;
    std::deque<transfer> transfers;
    bool is_connecting = false, is_aborted = false;
};

/* After any error Gloo's context is unusable, and must be destroyed on the thread that uses it. */
static status give_up(mesh *mesh, const std::string &why, struct error *err)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->transfers.clear();
    mesh->context.reset();
    mesh->is_connecting = false;
    return error_set(err, STATUS_BROKEN, "%s", mesh->is_aborted ? "the job was stopped" : why.c_str());
}

status mesh_listen(const membership *membership, mesh **out, struct text *address, struct error *err)
{
    try {
        auto created = std::make_unique<mesh>();
        created->rank = membership->rank;
        created->world_size = membership->world_size;
        {
            batch_scheduling batch;
            created->device = transport::tcp::CreateDevice(transport::tcp::attr(membership->host));
        }
        created->context = created->device->createContext(created->rank, created->world_size);
        created->context->setTimeout(connect_timeout);

        for (int peer = 0; peer < created->world_size; peer++)
            append_entry(peer == created->rank ? std::vector<char>()
                                               : created->context->createPair(peer)->address().bytes(),
                         address);
        *out = created.release();
        return STATUS_OK;
    } catch (const std::exception &problem) {
        return error_set(err, STATUS_FAILED,
                         "rank %d could not reach rank %d at %s, where it cannot even listen (%s); "
                         "its node's --advertise must be an address of that machine",
                         (membership->rank + 1) % membership->world_size, membership->rank, membership->host,
                         problem.what());
    }
}

/* Returns whether to go on. */
static bool set_connecting(mesh *mesh, bool is_connecting)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->is_connecting = is_connecting;
    return !mesh->is_aborted;
}

static std::string unreachable(int rank, int peer, const address *addresses, const std::exception &problem)
{
    auto name = [&](int who) {
        return "rank " + std::to_string(who) +
               (addresses[who].host ? std::string(" at ") + addresses[who].host : "");
    };
    return name(rank) + " and " + name(peer) + " cannot connect (" + problem.what() +
           "); each node's --advertise must be an address that the other nodes can reach";
}

status mesh_connect(mesh *mesh, const address *addresses, struct error *err)
{
    for (int peer = 0; peer < mesh->world_size && set_connecting(mesh, true); peer++) {
        try {
            if (peer != mesh->rank) {
                auto &pair = mesh->context->getPair(peer);
                pair->connect(read_entry(addresses[peer], mesh->rank, pair->address().bytes().size()));
            }
        } catch (const std::exception &problem) {
            return give_up(mesh, unreachable(mesh->rank, peer, addresses, problem), err);
        }
    }
    return set_connecting(mesh, false) ? STATUS_OK : give_up(mesh, "", err);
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

    /* Closing a pair wakes a wait for its connection, though not a wait for a transfer. */
    for (int peer = 0; mesh->is_connecting && peer < mesh->world_size; peer++)
        if (peer != mesh->rank)
            mesh->context->getPair(peer)->close();
}

static std::string lost(int peer, const std::exception &problem)
{
    return "lost rank " + std::to_string(peer) + ": " + problem.what();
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
        return give_up(mesh, mesh->failure, err);

    for (; count > 0; count--) {
        const transfer &oldest = mesh->transfers.front();
        try {
            if (!(oldest.is_send ? oldest.buffer->waitSend(transfer_timeout)
                                 : oldest.buffer->waitRecv(transfer_timeout)))
                return give_up(mesh, "", err);
        } catch (const std::exception &problem) {
            return give_up(mesh, lost(oldest.peer, problem), err);
        }

        std::lock_guard<std::mutex> guard(mesh->lock);
        mesh->transfers.pop_front();
    }
    return STATUS_OK;
}

void mesh_forget(mesh *mesh)
{
    std::lock_guard<std::mutex> guard(mesh->lock);
    mesh->transfers.clear();
}
