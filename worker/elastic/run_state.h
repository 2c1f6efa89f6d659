/* The run state: where a loop stands, its metrics, and the events that the scheduler may lack. A client of
 * the engine keeps one as its replicated state, and changes it only after a vote. Training thread only. */
#pragma once

#include "worker/elastic/engine.h"

/* At the start of a job, or with `stored` at a checkpoint. The caller calls message_free. */
RunState *run_state_create(size_t tensor_count, const Fingerprint *fingerprint, const TrainerState *stored);

/* The latest value of a metric; NULL if it has had none. */
const Metric *run_state_metric(const RunState *run, const char *name);
Metric *run_state_set_metric(RunState *run, const char *name, double value, int64_t step);

/* Numbers the record, so that the scheduler keeps it once whoever reports it. Rank 0 publishes it, and every
 * worker keeps a copy until the scheduler has acknowledged it. */
void run_state_record(RunState *run, const struct elastic *engine, struct actor *actor, Record *record);

/* Publishes those copies. */
void run_state_replay(const RunState *run, struct actor *actor);
