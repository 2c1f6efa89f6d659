/* The board is the one segment that all ranks of a group map. On it they meet, and tell each other
 * where their buffers lie. Rank 0 creates it, and is otherwise not special. */
#pragma once

#include "base/event_count.h"
#include "worker/collective/backend.h"
#include "worker/collective/common/signature.h"
#include "worker/collective/shm/segment.h"

#include <pthread.h>

enum { BOARD_MOST_SEGMENTS = 64, NOTICE_PAYLOAD_BYTES = 2048 };

/* An address that means the same to every rank. */
struct place {
    int32_t owner, segment;
    uint64_t offset;
};

/* What a rank brings to an operation. */
struct notice {
    _Alignas(64) struct signature signature;
    struct place place;
    unsigned char payload[NOTICE_PAYLOAD_BYTES]; /* a small all-reduce needs no more than this */
};

struct board_seat {
    struct notice notices[2]; /* in turn, so that a quick rank's next cannot spoil a slow one's reading */
    struct segment_name segments[BOARD_MOST_SEGMENTS];

    /* An exchange. The receiver clears `send_to` when it has its copy. */
    atomic_int send_to; /* a rank plus 1 */
    struct place send_place;
    uint64_t send_bytes;
};

struct board_memory {
    struct event_count event_count;
    atomic_uint_fast64_t arrivals;
    atomic_bool is_broken;
    struct board_seat seats[];
};

/* One rank's view. */
struct board {
    int rank, world_size;
    int64_t spin;
    uint64_t barriers;
    struct segment (*segments)[BOARD_MOST_SEGMENTS]; /* by owner; peers' are mapped on first use */
    int segment_count;                               /* our own */

    pthread_mutex_t lock; /* over the next three, against board_abort */
    struct segment own;
    struct board_memory *memory;
    bool is_aborted;
};

enum status board_listen(struct board *board, const struct membership *membership, struct text *address,
                         struct error *err);
enum status board_connect(struct board *board, const struct address *addresses, struct error *err);

/* Any thread. Breaks the group for every rank. */
void board_abort(struct board *board);
void board_close(struct board *board);

enum status board_barrier(struct board *board, struct error *err);

/* Waits until `*word` is `value`. Whoever stores it then flashes the beacon. */
enum status board_await(struct board *board, atomic_int *word, int value, struct error *err);

enum status board_allocate(struct board *board, size_t bytes, struct place *out, struct error *err);
enum status board_resolve(struct board *board, struct place place, char **out, struct error *err);

/* Whether the buffer lies in memory that peers can map, and where. */
bool board_locate(const struct board *board, const void *buffer, struct place *out);
