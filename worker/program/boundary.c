/* A program's boundaries, and the checkpoints that are taken at them. */
#include "base/signals.h"
#include "worker/program/internal.h"

void program_request_checkpoint(struct program *program)
{
    program->run->wants_checkpoint = true;
}

/* A failure may have left the latest one unfinished. Another is then taken in its place. */
static void check_latest_checkpoint(struct program *program)
{
    RunState *run = program->run;
    uint64_t generation = elastic_group(program->engine)->generation;
    if (generation == program->checked_generation)
        return;

    program->checked_generation = generation;
    if (run->checkpointed != run->restored &&
        run->checkpointed != elastic_newest_checkpoint(program->engine)) {
        run->checkpointed = run->restored;
        run->wants_checkpoint = true;
    }
}

/* A step has one checkpoint at most. The program can go on from any place at which that was taken. */
static enum status checkpoint_if_due(struct program *program, struct error *err)
{
    RunState *run = program->run;
    check_latest_checkpoint(program);
    bool is_due = run->wants_checkpoint || elastic_is_interrupted(program->engine);
    run->wants_checkpoint = false;
    if (!is_due || run->checkpointed == run->state->step)
        return STATUS_OK;

    profile_enter(&program->profile, PHASE_CHECKPOINT);
    run->checkpointed = run->state->step;
    enum status status = elastic_checkpoint(program->engine, run->state, &(struct state_files){0}, err);
    profile_enter(&program->profile, PHASE_BETWEEN);
    return status;
}

enum status program_boundary(struct program *program, bool is_inside_step, struct error *err)
{
    enum status status = elastic_boundary(program->engine, program->run->ticks, err);
    while (status == STATUS_OK && !is_inside_step) {
        status = checkpoint_if_due(program, err);
        if (status == STATUS_OK)
            status = elastic_yield(program->engine, err);
        if (status != STATUS_RETRY)
            return status;
        status = STATUS_OK;
    }
    return status;
}

/* Once the vote has passed, every worker's part has arrived. */
enum status program_rest(struct program *program, bool is_stored, struct error *err)
{
    enum status status;
    do {
        program->run->wants_checkpoint |= is_stored;
        status = program_boundary(program, false, err);
        if (status == STATUS_OK && is_stored) {
            elastic_await_checkpoint(program->engine);
            program->attempt = actor_flush(program->actor, &program->attempt_error);
        }
        if (status == STATUS_OK)
            status =
                program_vote(program, is_stored ? "the end of its training loop" : "the start of its program",
                             NULL, 0, false, err);
    } while (status == STATUS_RETRY);
    return status;
}

enum status program_unfreeze(struct program *program, struct error *err)
{
    if (program->sharding.trains_frozen)
        return STATUS_OK;
    program->sharding.trains_frozen = true;
    return elastic_unfreeze(program->engine, err);
}

enum status program_catch_sigterm(bool is_caught, struct error *err)
{
    if (is_caught)
        return signals_catch(SIGNALS_OF_PROGRAM, &(int){0}, err);
    signals_release_sigterm();
    return STATUS_OK;
}
