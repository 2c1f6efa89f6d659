/* Looks at the training thread before each heartbeat, from the actor's other thread. */
#pragma once

#include "worker/elastic/rendezvous.h"
#include "worker/telemetry/profile.h"

/* Adds to the heartbeat where the steps' time goes, and whether this worker has been in one phase for over
 * half the timeout. A worker that waits for its peers is not the one that is stuck. But if it goes on waiting
 * long after an abort, this ends the process, so that it is replaced. */
void watchdog_check(struct rendezvous *rendezvous, const struct profile *profile, int64_t timeout_ms,
                    ActorReport *heartbeat);
