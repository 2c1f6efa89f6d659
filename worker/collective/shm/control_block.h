/* The control block is the one segment that all ranks of a group map. It holds their barrier, and tells each
 * rank where the others' buffers lie. Rank 0 creates it, and is otherwise not special. */
#pragma once

#include "base/event_count.h"
#include "worker/collective/backend.h"
#include "worker/collective/common/signature.h"
#include "worker/collective/shm/segment.h"

#include <pthread.h>

enum { MAX_SEGMENTS = 64, INLINE_PAYLOAD_BYTES = 2048 };

/* An address that means the same to every rank. */
struct shared_address {
    int32_t owner, segment;
    uint64_t offset;
};

/* One rank's description of the operation under way. */
struct op_descriptor {
    _Alignas(64) struct signature signature;
    struct shared_address address;
    unsigned char payload[INLINE_PAYLOAD_BYTES]; /* a small all-reduce needs no more than this */
};

struct rank_slot {
    /* Used alternately, so that a fast rank's next operation cannot overwrite what a slow rank is reading. */
    struct op_descriptor descriptors[2];
    struct segment_name segments[MAX_SEGMENTS];

    /* An exchange. The receiver clears `send_to` when it has its copy. */
    atomic_int send_to; /* a rank plus 1 */
    struct shared_address send_address;
    uint64_t send_bytes;
};

struct control_memory {
    struct event_count event_count;
    atomic_uint_fast64_t arrivals;
    atomic_bool is_broken;
    struct rank_slot slots[];
};

/* One rank's view. */
struct control_block {
    int rank, world_size;
    int64_t spin;
    uint64_t barriers;
    struct segment (*segments)[MAX_SEGMENTS]; /* by owner; peers' are mapped on first use */
    int segment_count;                        /* our own */

    pthread_mutex_t lock; /* guards the next three against control_block_abort */
    struct segment own;
    struct control_memory *memory;
    bool is_aborted;
};

enum status control_block_listen(struct control_block *control, const struct group_config *config,
                                 struct text *address, struct error *err);
enum status control_block_connect(struct control_block *control, struct address *addresses,
                                  struct error *err);

/* Any thread. Breaks the group for every rank. */
void control_block_abort(struct control_block *control);
void control_block_close(struct control_block *control);

enum status control_block_barrier(struct control_block *control, struct error *err);

/* Waits until `*word` is `value`. Whoever stores it then calls event_count_notify. */
enum status control_block_await(struct control_block *control, atomic_int *word, int value,
                                struct error *err);

enum status control_block_allocate(struct control_block *control, size_t bytes, struct shared_address *out,
                                   struct error *err);

/* If that is the start of one of this rank's segments. */
void control_block_release(struct control_block *control, const void *memory);

enum status control_block_resolve(struct control_block *control, struct shared_address address, char **out,
                                  struct error *err);

/* Whether the buffer lies in memory that peers can map, and where. */
bool control_block_locate(const struct control_block *control, const void *buffer,
                          struct shared_address *out);
