#include "rpc/client/attach.h"
#include "rpc/proto/message.h"
#include "worker/program/internal.h"

#include <stdlib.h>

/* The scheduler's first call has the job. It is answered once the program is ready to join. */
static enum status await_job(struct program *program, struct error *err)
{
    struct actor_call prepare;
    if (!actor_next_call(program->actor, &prepare))
        return error_set(err, STATUS_INTERRUPTED, "the worker was stopped");

    program->job = message_unpack(&job_spec__descriptor,
                                  (ProtobufCBinaryData){prepare.size, (uint8_t *)prepare.argument});
    return program->job ? STATUS_OK : error_set(err, STATUS_FAILED, "the scheduler sent a malformed job");
}

enum status program_attach(const char *ticket, const char *keys, const struct strings *accepted,
                           struct program **out, struct error *err)
{
    struct attachment attachment;
    enum status status = client_attach(ticket, keys, accepted, &attachment, err);
    if (status != STATUS_OK)
        return status;

    struct program *program = memory_new(1, sizeof *program);
    program->gpu = attachment.gpu;
    program->actor_settings = (struct actor_settings){attachment.contact, attachment.job, attachment.worker,
                                                      attachment.heartbeat_ms, .is_in_program = true};
    status = actor_open(&program->actor_settings, &program->actor, err);
    if (status == STATUS_OK)
        status = await_job(program, err);
    if (status != STATUS_OK) {
        program_close(program, status, err);
        return status;
    }

    *out = program;
    return STATUS_OK;
}

static enum status open_device(struct program *program, struct error *err)
{
    const struct program_state *state = &program->state;
    const struct device_ops *ops;
    struct device_settings settings = {1, 1, TROUPE_FLOAT32, .index = state->gpu < 0 ? 0 : state->gpu,
                                       .allocator = state->allocator.allocate ? &state->allocator : NULL};
    enum status status = device_find(state->gpu < 0 ? "cpu" : "cuda", &ops, err);
    if (status == STATUS_OK)
        status = ops->open(&settings, &program->device, err);
    if (status != STATUS_OK)
        return status;

    program_set_stream(program, state->stream);
    return ops->reserve(program->device, DEVICE_CHUNK_BYTES, err);
}

enum status program_join(struct program *program, const struct program_state *state, struct error *err)
{
    const JobSpec *job = program->job;
    program->state = *state;
    enum status status = open_device(program, err);
    if (status != STATUS_OK)
        return status;

    program->sharding = (struct sharding){state->tensors,
                                          STATE_IN_BLOCKS,
                                          .zero_stage = state->zero_stage,
                                          .mirrors = (size_t)job->recovery->mirrors,
                                          .precision = TROUPE_FLOAT32,
                                          .is_exact = job->trainer->exact,
                                          .is_on_host = program->device->ops->is_host};
    program->client = program_client(program);
    struct elastic_settings settings =
        elastic_settings_of(job, program->actor, program->device, &program->profile);
    program->engine = elastic_create(&settings, &program->client);

    actor_reply(program->actor, STATUS_OK, NULL, NULL);
    status = elastic_join(program->engine, err);
    if (status == STATUS_OK) {
        program->profile.step = program_step(program) + 1;
        profile_enter(&program->profile, PHASE_BETWEEN);
    }
    return status;
}

/* Any worker may be the last that has some of the events. */
static void leave(struct program *program, enum status status, const struct text *result,
                  const struct error *err)
{
    if (program->run && elastic_is_member(program->engine) && status != STATUS_REJOIN)
        run_state_replay(program->run, program->actor);
    elastic_leave(program->engine, status, result, err);
}

void program_note_done(struct program *program)
{
    elastic_note_done(program->engine);
}

enum status program_finish(struct program *program, bool has_run_end, struct error *err)
{
    enum status status;
    program_note_done(program);
    do
        status = program_vote(program, "the end of its program", NULL, 0, false, err);
    while (status == STATUS_RETRY);
    if (status != STATUS_OK)
        return status;

    /* To a peer that is still in that vote, our exit would look like a failure. Nothing depends on this. */
    const struct process_group *group = elastic_group(program->engine);
    struct operation barrier = {OPERATION_ALL_REDUCE, ITEM_DOUBLE, &(double){0}, .count = 1,
                                .is_on_host = true};
    collective_run(group->collective, &barrier, &(struct error){0});

    profile_publish(&program->profile, group->rank, program->actor);
    leave(program, STATUS_OK, &(struct text){&(char){has_run_end ? 1 : 0}, .length = 1}, err);
    return STATUS_OK;
}

/* After a sticky error every call of the framework raises, in words of its own. */
static bool is_device_fault(const struct program *program, enum status status)
{
    struct device *device = program->device;
    bool is_failure = status == STATUS_FAILED || status == STATUS_INVALID || status == STATUS_NO_MEMORY;
    return is_failure && device && device->ops->check &&
           device->ops->check(device, &(struct error){0}) == STATUS_DEVICE_FAULT;
}

void program_close(struct program *program, enum status status, const struct error *err)
{
    status = is_device_fault(program, status) ? STATUS_DEVICE_FAULT : status;
    if (program->engine)
        leave(program, status, NULL, err);
    else if (program->job)
        actor_reply(program->actor, status, NULL, err);

    /* The report goes first, so that the peers' broken group is not taken for the cause. */
    if (program->actor)
        actor_flush(program->actor, &(struct error){0});
    elastic_destroy(program->engine);
    actor_close(program->actor);
    program_catch_sigterm(false, &(struct error){0});

    if (program->device)
        program->device->ops->close(program->device);
    message_free(program->run);
    message_free(program->job);
    free(program);
}

const JobSpec *program_job(const struct program *program)
{
    return program->job;
}

int program_gpu(const struct program *program)
{
    return program->gpu;
}

const struct elastic *program_engine(const struct program *program)
{
    return program->engine;
}

int64_t program_step(const struct program *program)
{
    return program->run->state->step;
}

struct device *program_device(const struct program *program)
{
    return program->device;
}

struct profile *program_profile(struct program *program)
{
    return &program->profile;
}

void program_set_stream(struct program *program, void *stream)
{
    if (program->device->ops->set_stream && program->state.allocator.allocate)
        program->device->ops->set_stream(program->device, stream);
}
