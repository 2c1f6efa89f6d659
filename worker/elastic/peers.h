/* Direct connections between the workers of a generation, for use while the scheduler is away. Each worker
 * listens all its life, and its kernel accepts whatever the process is doing. So a connection that is refused
 * means a dead peer, and never a slow one. One thread at a time. */
#pragma once

#include "base/text.h"
#include "rpc/proto/executor.pb-c.h"

#include <stdbool.h>

struct peers;

/* One that is unreachable, or frozen, has sent nothing for the timeout. It may come back. */
enum peer_state { PEER_UNKNOWN, PEER_ALIVE, PEER_DEAD, PEER_UNREACHABLE, PEER_STATE_COUNT };

/* NULL if it cannot listen. */
struct peers *peers_open(const char *host, int64_t timeout_ms);

/* Accepts NULL. */
void peers_close(struct peers *peers);

/* For an Endpoint's peer_address. The caller frees its data. */
ProtobufCBinaryData peers_address(const struct peers *peers);

/* The peers are now the first `count` members. */
void peers_set(struct peers *peers, const Members *members, size_t count, size_t own_rank);

/* Closes the connections, and forgets what they have shown. */
void peers_hang_up(struct peers *peers);

/* Connects, sends and receives, and waits at most that long for any of it to be possible. It also sends
 * heartbeats, so call it several times in each timeout. */
void peers_poll(struct peers *peers, int timeout_ms);

enum peer_state peers_state(const struct peers *peers, size_t rank);

/* Every peer gets the message, unless a later one takes its place. So does this worker. */
void peers_broadcast(struct peers *peers, const struct text *message);

/* The latest from that rank; empty if there is none. */
const struct text *peers_received(const struct peers *peers, size_t rank);
