/* A program's attempts, the votes that end them, and the events that follow. */
#include "base/memory.h"
#include "worker/program/internal.h"
#include "worker/zero/exchange.h"

#include <stdlib.h>
#include <string.h>

/* Makes one call of an attempt in that phase, unless an earlier one has failed. The watchdog takes a worker
 * in a collective's phase to be waiting, so the program's own code never runs in one. */
#define ATTEMPT(program, in_phase, call) \
    do { \
        enum phase before = (program)->profile.phase; \
        if ((program)->attempt == STATUS_OK) { \
            profile_enter(&(program)->profile, in_phase); \
            (program)->attempt = (call); \
            profile_enter(&(program)->profile, before); \
        } \
    } while (0)

/* An abort is noticed here too, so that a worker does not finish passes that are void. */
bool program_has_failed_attempt(const struct program *program)
{
    return program->attempt != STATUS_OK ||
           collective_status(elastic_group(program->engine)->collective, &(struct error){0}) != STATUS_OK;
}

/* Gradients */

static struct gradients *gradients_of(const struct program *program)
{
    return elastic_replica(program->engine)->gradients;
}

void program_begin_round(struct program *program, size_t round, size_t rounds)
{
    if (program->attempt == STATUS_OK)
        gradients_begin_round(gradients_of(program), round, rounds);
}

float *program_acquire_gradient(struct program *program, size_t tensor, bool *accumulates)
{
    float *memory = NULL;
    if (program->attempt == STATUS_OK)
        program->attempt =
            gradients_acquire(gradients_of(program), tensor, &memory, accumulates, &program->attempt_error);
    return program->attempt == STATUS_OK ? memory : NULL;
}

void program_release_gradient(struct program *program, size_t tensor)
{
    if (program->attempt == STATUS_OK)
        program->attempt = gradients_release(gradients_of(program), tensor, &program->attempt_error);
}

void program_end_round(struct program *program, bool is_last)
{
    const struct replica *replica = elastic_replica(program->engine);
    struct error *err = &program->attempt_error;
    ATTEMPT(program, PHASE_REDUCE, gradients_end_round(replica->gradients, err));
    if (is_last)
        ATTEMPT(program, PHASE_REDUCE,
                gradients_send_to_holders(replica->gradients, &replica->store, &replica->group, err));
}

const float *program_summed_gradient(const struct program *program, size_t tensor)
{
    const struct replica *replica = elastic_replica(program->engine);
    const struct partition *partition = &replica->partition;
    if (partition->reduces_to_all)
        return gradients_summed(replica->gradients, tensor, 0);
    if (!partition_holds_tensor(partition, replica->group.rank, tensor))
        return NULL;
    return shard_store_gradient(&replica->store, replica->gradients, partition_shard_of(partition, tensor),
                                tensor, 0);
}

/* Other attempts */

void program_broadcast(struct program *program, size_t root, struct text *bytes, const char *purpose)
{
    ATTEMPT(program, PHASE_VOTE,
            process_group_broadcast(elastic_group(program->engine), root, bytes, purpose,
                                    &program->attempt_error));
}

void program_all_gather(struct program *program, struct text *all, const char *purpose)
{
    ATTEMPT(program, PHASE_VOTE,
            process_group_all_gather(elastic_group(program->engine), all, purpose, &program->attempt_error));
}

uint64_t program_start_transfers(struct program *program, struct p2p_batch *batch)
{
    if (program->attempt != STATUS_OK)
        p2p_batch_clear(batch);
    return p2p_batch_start(batch, elastic_group(program->engine)->collective);
}

uint64_t program_start(struct program *program, const struct operation *operations, size_t count)
{
    bool goes = program->attempt == STATUS_OK && count > 0;
    return goes ? collective_start(elastic_group(program->engine)->collective, operations, count) : 0;
}

void program_wait(struct program *program, uint64_t ticket)
{
    struct collective *collective = elastic_group(program->engine)->collective;
    if (ticket > 0 && program->attempt != STATUS_OK)
        collective_wait(collective, ticket, &(struct error){0});
    else if (ticket > 0)
        ATTEMPT(program, PHASE_GATHER, collective_wait(collective, ticket, &program->attempt_error));
}

void program_gather_parameters(struct program *program)
{
    ATTEMPT(program, PHASE_GATHER, elastic_gather(program->engine, &program->attempt_error));
}

/* Votes */

/* What every ballot has before the program's own numbers. */
struct ballot_header {
    struct stop_votes stops;
    double checkpoints;
};

enum status program_vote(struct program *program, const char *operation, double *values, size_t count,
                         bool is_step, struct error *err)
{
    struct ballot_header *header = memory_new(1, sizeof *header + count * sizeof *values);
    double *own = (double *)(header + 1);
    for (size_t i = 0; i < count; i++)
        own[i] = values[i];
    program->is_warned |= actor_take_warning(program->actor);
    header->checkpoints = is_step && program->is_warned;
    struct ballot ballot = {operation, (double *)header, sizeof *header / sizeof *values + count,
                            .stops = is_step ? &header->stops : NULL};

    enum phase before = program->profile.phase;
    enum status status = program->attempt;
    if (status != STATUS_OK)
        *err = program->attempt_error;
    program->attempt = STATUS_OK;
    profile_enter(&program->profile, PHASE_VOTE);
    status = elastic_vote(program->engine, status, &ballot, err);
    profile_enter(&program->profile, before);

    if (status == STATUS_OK) {
        for (size_t i = 0; i < count; i++)
            values[i] = own[i];
        program->run->ticks++;
        program->run->wants_checkpoint |= header->checkpoints > 0;
        program->is_warned &= !is_step;
    }
    free(header);
    return status;
}

/* Events */

void program_record_step(struct program *program, StepRecord *step)
{
    TrainerState *state = program->run->state;
    int64_t every = program->job->checkpoint->every_steps;
    step->step = ++state->step;
    state->epoch = step->epoch;
    program->run->wants_checkpoint |= every > 0 && state->step % every == 0;
    profile_begin_step(&program->profile, state->step + 1);

    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_STEP;
    record.step = step;
    run_state_record(program->run, program->engine, program->actor, &record);
}

void program_record_metric(struct program *program, MetricRecord *metric)
{
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_METRIC;
    record.metric = metric;
    run_state_record(program->run, program->engine, program->actor, &record);
}

void program_record_validation(struct program *program, ValidationRecord *validation)
{
    validation->step = program->run->state->step;
    Record record = RECORD__INIT;
    record.kind_case = RECORD__KIND_VALIDATION;
    record.validation = validation;
    run_state_record(program->run, program->engine, program->actor, &record);
}

void program_set_step(struct program *program, int64_t step)
{
    program->run->state->step = step;
    program->profile.step = step + 1;
}
