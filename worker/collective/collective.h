/* The interface to collectives: one worker's end of a process group.
 *
 * All ranks issue the same operations in the same order, in place, on device memory, and all get the same
 * bits. See collective_sums_in_rank_order. Any call may return STATUS_BROKEN, after which every
 * call does. If ranks disagree about an operation, the error names them; for NCCL, see collective_fence.
 *
 * A group on NCCL also has a back end on the host, which carries the operations on host memory. Success on
 * NCCL proves nothing: when one rank aborts, the others may find rubbish in every buffer that they were to
 * receive, their own parts included. So an operation on the host begins only once this rank's operations on
 * the device have ended, with no abort. If it is an all-reduce or an all-gather, its success then confirms
 * all that came before it. Nothing may be kept that rests on data which has not been confirmed.
 *
 * Training thread only, except where a function says otherwise. */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "worker/device/device.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum operation_kind {
    OPERATION_REDUCE_SCATTER, /* `buffer` has a part for each rank, and each gets the sum of its own */
    OPERATION_ALL_GATHER,     /* each rank's part reaches the others */
    OPERATION_ALL_REDUCE,     /* may be skipped if the count is 0, so a barrier needs an item */
    OPERATION_BROADCAST,      /* from `root` */
    OPERATION_REDUCE,         /* only `root` gets the sum, and the others' buffers may be changed */
    OPERATION_EXCHANGE,       /* a send and a receive: only the ranks named take part */
};

/* Bytes cannot be summed. */
enum item_type { ITEM_BYTE = 1, ITEM_HALF = 2, ITEM_FLOAT = 4, ITEM_DOUBLE = 8 /* each is its size */ };

enum { NOBODY = -1 };

/* One half of an exchange, which sends and receives at once so that a ring cannot deadlock. */
struct p2p_op {
    int peer; /* another rank, or NOBODY */
    void *buffer;
    size_t bytes;
};

struct operation {
    enum operation_kind kind;
    enum item_type type;
    void *buffer;
    size_t count; /* of one part, where the buffer has parts */
    int root;
    struct p2p_op send, receive;
    uint32_t half_type; /* of ITEM_HALFs that are summed: TROUPE_BFLOAT16 or TROUPE_FLOAT16 */
    bool is_on_host;    /* Its buffers are in host memory. Only collective_run takes such an operation. */

    /* Ranks must agree on these too. */
    const char *purpose;      /* as "the vote"; may be NULL */
    uint64_t sequence_number; /* tells apart operations with the same purpose */
};

struct group_config {
    int rank, world_size;
    int node_threads;      /* the job's threads on this node, over all its workers */
    const char *host;      /* where peers reach this node */
    struct device *device; /* outlives the group */
    int64_t timeout_ms;    /* after which a peer whose machine does not answer counts as lost */
    const struct device_backend *device_backend; /* for device memory; NULL if that goes through the host */
    const atomic_bool *is_awaited; /* for back ends: whether the training thread has nothing else to do */
    const uint32_t *nodes;         /* by rank: a number for its node. Without them, TCP carries everything. */
};

/* What one rank's listen returned. */
struct address {
    const void *bytes;
    size_t size;
    const char *host;    /* for errors; may be NULL */
    bool is_unreachable; /* set by a connect that has tried that rank in vain, if the back end can tell */
};

struct collective;
struct backend;

/* The back ends that need no GPU, NULL last. */
extern const struct backend *const backends[];

/* NULL unless it is one of those. */
const struct backend *backend_find(const char *name);
const char *backend_name(const struct backend *backend);

/* Sets *out to NULL if the name is of a back end on the host. An error says what is available. */
enum status device_backend_find(const char *name, const struct device_backend **out, struct error *err);

/* Joining has two steps, with the scheduler between them: every rank listens, which appends its
 * address, then every rank connects, given all the addresses by rank. The caller owns *out. */
enum status collective_listen(const struct backend *backend, const struct group_config *config,
                              struct collective **out, struct text *address, struct error *err);
enum status collective_connect(struct collective *group, struct address *addresses, struct error *err);

/* Accepts NULL. */
void collective_destroy(struct collective *group);

/* From any thread: calls under way and calls to come return STATUS_BROKEN at once. */
void collective_abort(struct collective *group);

/* The failure that every call now returns, if there has been one. It does not wait. */
enum status collective_status(struct collective *group, struct error *err);

/* From any thread: whether the training thread, or its GPU, is waiting for peers. */
bool collective_is_awaited(const struct collective *group);

/* From any thread, now and then. NCCL may wait for ever for a peer that is cut off, so this aborts it if the
 * host's back end has lost that peer. */
void collective_check_peers(struct collective *group);

/* The time that this process has spent waiting for operations, in all its groups. */
int64_t collective_nanoseconds(void);

/* Aborts, and returns once nothing of the group's runs any more. Its memory stays, and the device is fit for
 * another group. */
void collective_retire(struct collective *group);

/* Whether device memory travels by NCCL. */
bool collective_is_on_device(const struct collective *group);

/* Whether queued operations go on while the caller computes. */
bool collective_overlaps(const struct collective *group);

/* For device memory. It holds on shared memory, and on TCP among a few ranks unless nodes have several. */
bool collective_sums_in_rank_order(const struct collective *group);

/* Zeroed device memory that is cheapest for operations to move. It lasts no longer than the group. `out` is
 * the address of any kind of pointer. */
enum status collective_allocate(struct collective *group, size_t bytes, void *out, struct error *err);

/* Gives such memory up, once no operation uses it. Accepts NULL. Peers that have mapped it then see zeros. */
void collective_release(struct collective *group, void *memory);

/* As collective_allocate, for contents that are replicated on all ranks. All ranks call it together, and may
 * share one copy. So a rank writes only its own parts, and only between a collective that ends everyone's
 * reading and the all-gather of those parts. */
enum status collective_allocate_replicated(struct collective *group, size_t bytes, void *out,
                                           struct error *err);
bool backend_shares_replicated(const struct backend *backend);

/* Queues operations, which may go on in the background. They must not depend on each other, since NCCL runs
 * them as one. Leave their buffers alone until a wait for the ticket, or for a later one, has returned. With
 * NCCL that wait is the device's, not the host's. */
uint64_t collective_start(struct collective *group, const struct operation *operations, size_t count);
enum status collective_wait(struct collective *group, uint64_t ticket, struct error *err);

/* Finishes the queued operations, and then runs this one. */
enum status collective_run(struct collective *group, const struct operation *operation, struct error *err);

/* On NCCL, a barrier on the host, which confirms the operations before it. It also names ranks that disagree,
 * as NCCL cannot, so call it after code that may have run operations on some ranks only. On other back ends
 * it does nothing. */
enum status collective_fence(struct collective *group, const char *purpose, struct error *err);
