/* How the engine reaches a program's state. What is replicated travels as the length of the packed run state
 * in 8 bytes, the run state, and then the program's own bytes, which no protobuf limit binds. */
#include "rpc/proto/message.h"
#include "worker/checkpoint/saved_weights.h"
#include "worker/elastic/fingerprint.h"
#include "worker/program/internal.h"

#include <endian.h>
#include <string.h>

static enum status save(void *context, struct text *out, struct state_files *files, struct error *err)
{
    const struct program *program = context;
    uint64_t length = htole64(protobuf_c_message_get_packed_size(&program->run->base));
    text_append(out, &length, sizeof length);
    message_pack(program->run, out);
    return program->state.save(program->state.context, out, files, err);
}

/* `run` may be NULL. */
static enum status load_from(struct program *program, ProtobufCBinaryData saved, struct state_files *files,
                             enum origin origin, RunState **run, struct error *err)
{
    uint64_t length = UINT64_MAX;
    if (saved.len >= sizeof length)
        memcpy(&length, saved.data, sizeof length);
    length = le64toh(length);
    if (saved.len < sizeof length || length > saved.len - sizeof length)
        return error_set(err, STATUS_FAILED, "the program's state is cut short");

    uint8_t *packed = saved.data + sizeof length;
    if (run && !(*run = message_unpack(&run_state__descriptor, (ProtobufCBinaryData){length, packed})))
        return error_set(err, STATUS_FAILED, "another worker runs another release of troupe");

    ProtobufCBinaryData own = {saved.len - sizeof length - length, packed + length};
    return program->state.load(program->state.context, own, files, origin, err);
}

static enum status reset(void *context, struct error *err)
{
    (void)err;
    struct program *program = context;
    message_free(program->run);
    program->run = NULL;
    return STATUS_OK;
}

static enum status load(void *context, const struct text *saved, struct state_files *files, struct error *err)
{
    struct program *program = context;
    reset(program, err);
    return load_from(program, message_bytes(saved), files, ORIGIN_SURVIVOR, &program->run, err);
}

/* From a checkpoint, or the start */

static enum status start_as_first_rank(struct program *program, const struct process_group *group,
                                       struct error *err)
{
    struct text saved = {0};
    struct state_files none = {0}; /* callbacks are not set up yet */
    enum status status = group->rank == 0 ? save(program, &saved, &none, err) : STATUS_OK;
    if (status == STATUS_OK)
        status = process_group_broadcast(group, 0, &saved, "the sharing of the first state", err);
    if (status == STATUS_OK)
        status = load_from(program, message_bytes(&saved), &none, ORIGIN_START, NULL, err);
    text_free(&saved);
    return status;
}

static enum status check_checkpoint(const struct program *program, const struct checkpoint *checkpoint,
                                    struct error *err)
{
    if (checkpoint->manifest->format != CHECKPOINT_FORMAT__CHECKPOINT_FORMAT_BLOCKS)
        return error_set(
            err, STATUS_INVALID,
            "%s was written by a job file's model or by an earlier release's troupe.Trainer, and "
            "resumes only there",
            checkpoint->folder);

    struct text differences = {0};
    struct fingerprint_items stored = {checkpoint->state->fingerprint, checkpoint->state->n_fingerprint};
    enum status status = fingerprint_compare(fingerprint_stored(program->state.fingerprint), stored,
                                             "in the checkpoint", &differences)
                             ? STATUS_OK
                             : error_set(err, STATUS_INVALID, "%s is of another model or optimizer: %s",
                                         checkpoint->folder, differences.data);
    text_free(&differences);
    return status;
}

static enum status restore(void *context, const struct process_group *group, const Members *members,
                           struct checkpoint *checkpoint, struct error *err)
{
    (void)members;
    struct program *program = context;
    bool is_inherited;
    enum status status = checkpoint_choose(program->job, checkpoint, &is_inherited, err);
    if (status != STATUS_OK)
        return status;

    program->run = run_state_create(0, program->state.fingerprint, checkpoint->state);
    if (!checkpoint->state)
        return start_as_first_rank(program, group, err);

    ProtobufCBinaryData saved;
    status = check_checkpoint(program, checkpoint, err);
    if (status == STATUS_OK)
        status = checkpoint_find_bytes(checkpoint, string_copy(CHECKPOINT_CLIENT_STATE), &saved, err);
    if (status == STATUS_OK && group->rank == 0)
        status = saved_weights_resend(checkpoint, program->actor, &(bool){false}, err);
    return status == STATUS_OK ? load_from(program, saved, &checkpoint->files,
                                           is_inherited ? ORIGIN_EARLIER_JOB : ORIGIN_CHECKPOINT, NULL, err)
                               : status;
}

/* The events that an earlier rank 0 may have taken with it go first. */
static void describe(void *context, GroupReady *ready)
{
    const struct program *program = context;
    run_state_replay(program->run, program->actor);
    ready->step = program->run->state->step;
    ready->next_record = program->run->state->next_record;
}

/* Blocks */

static enum status get_block(void *context, size_t tensor, struct block *out, struct error *err)
{
    const struct program_state *state = &((struct program *)context)->state;
    return state->blocks.get(state->context, tensor, out, err);
}

static enum status put_block(void *context, size_t tensor, const struct block *block, struct error *err)
{
    const struct program_state *state = &((struct program *)context)->state;
    return state->blocks.put(state->context, tensor, block, err);
}

static void drop_block(void *context, size_t tensor)
{
    const struct program_state *state = &((struct program *)context)->state;
    state->blocks.drop(state->context, tensor);
}

struct elastic_client program_client(struct program *program)
{
    return (struct elastic_client){
        .sharding = &program->sharding,
        .fingerprint = program->state.fingerprint,
        .cannot_reset = true,
        .context = program,
        .save = save,
        .load = load,
        .reset = reset,
        .restore = restore,
        .describe = describe,
        .blocks = {get_block, put_block, drop_block},
    };
}
