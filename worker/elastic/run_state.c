#include "worker/elastic/run_state.h"

#include "base/clock.h"
#include "rpc/job/outputs.h"
#include "rpc/proto/generation.h"
#include "rpc/proto/message.h"

#include <string.h>

RunState *run_state_create(size_t tensor_count, const Fingerprint *fingerprint, const TrainerState *stored)
{
    RunState *run = message_create(&run_state__descriptor);
    run->checkpointed = run->restored = stored ? stored->step : -1;

    TrainerState *state = run->state =
        stored ? message_copy(stored) : message_create(&trainer_state__descriptor);
    while (state->n_tensor_steps < tensor_count)
        *MESSAGE_APPEND(state, tensor_steps) = 0;
    for (size_t i = 0; i < state->n_metrics; i++)
        state->metrics[i]->tick = 0;

    MESSAGE_CLEAR(state, fingerprint);
    for (size_t i = 0; i < fingerprint->n_stored; i++)
        *MESSAGE_APPEND(state, fingerprint) = message_copy(fingerprint->stored[i]);
    return run;
}

const Metric *run_state_metric(const RunState *run, const char *name)
{
    for (size_t i = 0; i < run->state->n_metrics; i++)
        if (strcmp(run->state->metrics[i]->name, name) == 0)
            return run->state->metrics[i];
    return NULL;
}

Metric *run_state_set_metric(RunState *run, const char *name, double value, int64_t step)
{
    Metric *metric = (Metric *)run_state_metric(run, name);
    if (!metric) {
        metric = *MESSAGE_APPEND(run->state, metrics) = message_create(&metric__descriptor);
        metric->name = string_copy(name);
    } else if (metric->step != step) {
        metric->is_frequent = metric->step == step - 1;
    }

    metric->value = value;
    metric->step = step;
    metric->tick = run->ticks + 1;
    return metric;
}

static void forget_records(RunState *run, uint64_t below)
{
    size_t count = 0;
    while (count < run->n_records && run->records[count]->number < below)
        message_free(run->records[count++]);
    run->n_records -= count;
    if (count > 0)
        memmove(run->records, run->records + count, run->n_records * sizeof *run->records);
}

void run_state_record(RunState *run, const struct elastic *engine, struct actor *actor, Record *record)
{
    const struct process_group *group = &elastic_replica(engine)->group;
    forget_records(run, actor_acknowledged(actor, generation_of_scheduler(group->generation)));

    TrainerState *state = run->state;
    uint64_t first = (uint64_t)state->step << OUTPUT_RECORD_STEP_SHIFT | 1;
    record->number = state->next_record > first ? state->next_record : first;
    record->time = clock_unix_microseconds();
    state->next_record = record->number + 1;
    *MESSAGE_APPEND(run, records) = message_copy(record);

    /* During a recovery it waits for the next rank 0's replay, so that it cannot overtake one that was lost.
     */
    if (group->rank == 0 && !elastic_is_recovering(engine))
        actor_publish(actor, record);
}

void run_state_replay(const RunState *run, struct actor *actor)
{
    for (size_t i = 0; i < run->n_records; i++)
        actor_publish(actor, run->records[i]);
}
