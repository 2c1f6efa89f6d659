/* A program is a user's own training loop, run as a command, that has attached to its job. This is the
 * elastic engine's client on its behalf: it keeps the job's step, events and checkpoints, and offers each of
 * the engine's operations as a plain call. The program computes gradients and updates itself.
 *
 * The functions that return a status return what engine.h says, apart from STATUS_BROKEN. After any but
 * STATUS_OK and STATUS_RETRY, only program_close is left to call. One thread at a time. */
#pragma once

#include "base/string_list.h"
#include "rpc/proto/job.pb-c.h"
#include "worker/collective/p2p_batch.h"
#include "worker/elastic/engine.h"

struct program;

/* The beginning and the end: program.c */

/* `ticket` is from the environment, and the next two are as for client_attach. The caller owns *out. */
enum status program_attach(const char *ticket, const char *keys, const struct strings *accepted,
                           struct program **out, struct error *err);

/* With its keys resolved. */
const JobSpec *program_job(const struct program *program);

/* Its own among those that the process sees, or -1 if the job was given none. */
int program_gpu(const struct program *program);

/* Where a worker's state comes from. */
enum origin {
    ORIGIN_START,       /* rank 0's program, as it was written */
    ORIGIN_SURVIVOR,    /* the job is under way */
    ORIGIN_CHECKPOINT,  /* one of this job's */
    ORIGIN_EARLIER_JOB, /* the checkpoint that --resume named */
};

/* What the program keeps itself. The calls come from inside the functions of this header. */
struct program_state {
    struct tensor_table tensors;
    const Fingerprint *fingerprint;
    int zero_stage;
    int gpu; /* or -1 for the CPU */

    /* On a GPU: the framework's allocator, and the stream on which it computes. */
    struct device_allocator allocator;
    void *stream;

    void *context;
    enum status (*save)(void *context, struct text *out, struct state_files *files, struct error *err);
    enum status (*load)(void *context, ProtobufCBinaryData saved, struct state_files *files,
                        enum origin origin, struct error *err);
    struct block_ops blocks;
};

/* Waits for the group. It returns once the parameters are in place, and `load` has been called. Borrows what
 * `state` points to. */
enum status program_join(struct program *program, const struct program_state *state, struct error *err);

/* From here on it only waits for the others to end, which counts against none of them. */
void program_note_done(struct program *program);

/* The last operation. `has_run_end` tells the scheduler that this worker has been the main one since training
 * ended, so that no other need be started to run the rest of the program. */
enum status program_finish(struct program *program, bool has_run_end, struct error *err);

/* Reports `status` unless the program has finished, waits for what has been sent to arrive, and frees it. If
 * the GPU has faulted, a failure is reported as STATUS_DEVICE_FAULT, whatever the program took it for. */
void program_close(struct program *program, enum status status, const struct error *err);

/* Boundaries: boundary.c */

/* Before a step's passes: workers may enter and leave here, and a checkpoint that is due is begun. The
 * program marks it again after STATUS_RETRY, and goes no further until a vote has passed. Before a
 * step's further passes, which is `is_inside_step`, only a failure changes the group, and nothing is stored.
 */
enum status program_boundary(struct program *program, bool is_inside_step, struct error *err);

/* A boundary with an operation of its own, after which the program may do anything. With `is_stored`, it
 * returns once the scheduler has a checkpoint of this step. It never returns STATUS_RETRY. */
enum status program_rest(struct program *program, bool is_stored, struct error *err);

/* All workers call these together. The second is for a boundary, and makes room for the gradients of the
 * parameters that were frozen. */
void program_request_checkpoint(struct program *program);
enum status program_unfreeze(struct program *program, struct error *err);

/* Between training loops there is no next step at which to stop, so SIGTERM is the program's own again. */
enum status program_catch_sigterm(bool is_caught, struct error *err);

/* Attempts: operations.c
 *
 * An attempt is any number of these calls, and then program_vote. Once one has failed the rest do nothing,
 * and the vote deals with the failure. */

bool program_has_failed_attempt(const struct program *program);

/* As the device's `set_stream`. On the CPU it does nothing. */
void program_set_stream(struct program *program, void *stream);

/* As in gradients.h. The memory is NULL if the attempt has failed. */
void program_begin_round(struct program *program, size_t round, size_t rounds);
float *program_acquire_gradient(struct program *program, size_t tensor, bool *accumulates);
void program_release_gradient(struct program *program, size_t tensor);
void program_end_round(struct program *program, bool is_last);

/* As in process_group.h. */
void program_broadcast(struct program *program, size_t root, struct text *bytes, const char *purpose);
void program_all_gather(struct program *program, struct text *all, const char *purpose);

/* For a program that moves its own tensors, as at stage 3. Each of the first two returns a ticket, or 0 if it
 * has started nothing. Wait for that even if the attempt has failed, before any of its memory is freed. */
uint64_t program_start_transfers(struct program *program, struct p2p_batch *batch);
uint64_t program_start(struct program *program, const struct operation *operations, size_t count);
void program_wait(struct program *program, uint64_t ticket);

/* Makes the parameters whole after an update. */
void program_gather_parameters(struct program *program);

/* Replaces the values with their sums over the workers. A step's vote also carries any worker's request to
 * stop, or for a checkpoint, which the next boundary then meets. */
enum status program_vote(struct program *program, const char *operation, double *values, size_t count,
                         bool is_step, struct error *err);

/* After a step's vote, until the next boundary: the sum of a tensor's gradient, or NULL if it is elsewhere.
 */
const float *program_summed_gradient(const struct program *program, size_t tensor);

/* Events. All workers record the same ones, after a vote. */

/* It numbers the step, and counts it as taken. */
void program_record_step(struct program *program, StepRecord *step);
void program_record_metric(struct program *program, MetricRecord *metric);
void program_record_validation(struct program *program, ValidationRecord *validation);

/* Before the first boundary of a job that has restored nothing: these steps were taken elsewhere. */
void program_set_step(struct program *program, int64_t step);

/* Files in the job's results: files.c */

enum file_use {
    FILE_REPLACED,
    FILE_APPENDED,
    FILE_MODEL,   /* the job's own weights, whose name is no callback's to use */
    FILE_WEIGHTS, /* replaced, and kept in later checkpoints; the call returns once the scheduler has it */
};

/* A file's pieces go in order. */
struct file_piece {
    ProtobufCBinaryData bytes;
    uint64_t offset;
    bool is_last;
};

/* The program may go on after a failure, such as a name that is one of troupe's own. */
enum status program_send_file(struct program *program, const char *name, struct file_piece piece,
                              enum file_use use, struct error *err);

/* Where this worker stands, once it has joined. */

const struct elastic *program_engine(const struct program *program);
int64_t program_step(const struct program *program);
struct device *program_device(const struct program *program);
struct profile *program_profile(struct program *program);
