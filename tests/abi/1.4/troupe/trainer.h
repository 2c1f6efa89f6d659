/* What a callback's hooks can call. Include <troupe/callback.h> rather than this.
 *
 * A misused call does nothing, and fails the job with a message when the hook returns. */
#ifndef TROUPE_TRAINER_H
#define TROUPE_TRAINER_H

#include "matrix.h"
#include "plugin.h"

typedef struct troupe_trainer troupe_trainer;

typedef enum { TROUPE_SUM = 1, TROUPE_MEAN, TROUPE_MIN, TROUPE_MAX } troupe_reduction;

/* Elements of a tensor where they lie, which on a GPU is device memory. They are for reading, until the hook
 * returns. Passed by value, so its layout cannot change within a major version. */
typedef struct troupe_slice {
    const void *data;
    size_t first, count; /* among the tensor's elements, in the order of its memory */
    uint32_t type;       /* TROUPE_FLOAT32, TROUPE_BFLOAT16 or TROUPE_FLOAT16 */
    float scale;         /* they are the true values times this, which is 1 unless the loss is scaled */
} troupe_slice;

/* What troupe_declare_tensor_state returns. */
typedef int troupe_tensor_state;

typedef enum { TROUPE_FROM_ZEROS = 1, TROUPE_FROM_WEIGHTS } troupe_state_start;

/* Some of one parameter's weights, and a float of state for each. Both lie on the device. */
typedef struct troupe_state_part {
    const char *name; /* the parameter's */
    troupe_slice weights;
    float *state;
} troupe_state_part;

typedef struct troupe_trainer_api {
    int (*rank)(troupe_trainer *);
    int (*world_size)(troupe_trainer *);
    int (*epoch)(troupe_trainer *);
    int64_t (*step)(troupe_trainer *);
    double (*loss)(troupe_trainer *);
    uint64_t (*peak_memory)(troupe_trainer *);
    void (*log)(troupe_trainer *, const char *, double);
    void (*request_stop)(troupe_trainer *);
    size_t (*samples)(troupe_trainer *);
    bool (*metric)(troupe_trainer *, const char *, double *);
    double (*learning_rate)(troupe_trainer *);
    const char *(*tensor_name)(troupe_trainer *, size_t);
    size_t (*tensor_size)(troupe_trainer *, const char *);
    const size_t *(*tensor_shape)(troupe_trainer *, const char *, size_t *);
    troupe_status (*read_parameter)(troupe_trainer *, const char *, float *, size_t);
    void (*set_learning_rate)(troupe_trainer *, double);
    void (*request_checkpoint)(troupe_trainer *);
    troupe_status (*all_reduce)(troupe_trainer *, double *, size_t, troupe_reduction);
    troupe_status (*broadcast)(troupe_trainer *, void *, size_t, int);
    troupe_status (*barrier)(troupe_trainer *);
    troupe_status (*read_gradient)(troupe_trainer *, const char *, float *, size_t);
    void (*save_state)(troupe_trainer *, const void *, size_t);
    void (*write_file)(troupe_trainer *, const char *, const void *, size_t);
    void (*append_file)(troupe_trainer *, const char *, const void *, size_t);
    void (*save_weights)(troupe_trainer *, const char *);
    troupe_status (*write_parameter)(troupe_trainer *, const char *, const float *, size_t);
    bool (*tensor_is_frozen)(troupe_trainer *, const char *);
    troupe_status (*gradient_norm)(troupe_trainer *, const char *, double *);
    bool (*gpu_stream)(troupe_trainer *, void **);
    troupe_slice (*parameter_slice)(troupe_trainer *, const char *);
    troupe_slice (*gradient_slice)(troupe_trainer *, const char *);
    void (*lerp)(troupe_trainer *, float *, troupe_slice, float);
    const troupe_state_part *(*state_parts)(troupe_trainer *, troupe_tensor_state, size_t *);
    troupe_status (*swap_tensor_state)(troupe_trainer *, troupe_tensor_state);
    troupe_status (*read_tensor_state)(troupe_trainer *, troupe_tensor_state, const char *, float *, size_t);
    troupe_status (*save_tensor_state)(troupe_trainer *, troupe_tensor_state, const char *);
} troupe_trainer_api;

struct troupe_trainer {
    troupe_call call;
    const troupe_trainer_api *api;
};

/* Reading */

static inline int troupe_rank(troupe_trainer *trainer)
{
    return trainer->api->rank(trainer);
}

static inline int troupe_world_size(troupe_trainer *trainer)
{
    return trainer->api->world_size(trainer);
}

/* Counts from 0. */
static inline int troupe_epoch(troupe_trainer *trainer)
{
    return trainer->api->epoch(trainer);
}

/* Counts from 1, as events do: the step under way in a step's hooks, elsewhere the last one taken. */
static inline int64_t troupe_step(troupe_trainer *trainer)
{
    return trainer->api->step(trainer);
}

/* The number of this worker's samples in that step. With none, it has joined: see TROUPE_JOINABLE. */
static inline size_t troupe_samples(troupe_trainer *trainer)
{
    return trainer->api->samples(trainer);
}

/* The mean loss of the latest step, over all workers. NaN before the first. */
static inline double troupe_loss(troupe_trainer *trainer)
{
    return trainer->api->loss(trainer);
}

/* The latest "loss", "lr", "grad_norm", "val_loss" or "val_accuracy", or the latest mean of what callbacks
 * have logged under a name. False if there has been none. A value that is logged in a step can be read once
 * that step ends, and one in a validation batch once all those batches end. Any other can be read once the
 * hook that logged it ends. A troupe.Loop has only "loss" and "lr" of its own, and what its program logs. */
static inline bool troupe_metric(troupe_trainer *trainer, const char *name, double *value)
{
    return trainer->api->metric(trainer, name, value);
}

/* optimizer.lr, or what a callback has set. The metric "lr" is this times the schedule's factor. */
static inline double troupe_learning_rate(troupe_trainer *trainer)
{
    return trainer->api->learning_rate(trainer);
}

/* The most bytes that this worker has held on its device. */
static inline uint64_t troupe_peak_memory(troupe_trainer *trainer)
{
    return trainer->api->peak_memory(trainer);
}

/* The name of the model's parameter at `index`, or NULL past the last. */
static inline const char *troupe_tensor_name(troupe_trainer *trainer, size_t index)
{
    return trainer->api->tensor_name(trainer, index);
}

/* The parameter's number of floats; 0 if the model has no such parameter. */
static inline size_t troupe_tensor_size(troupe_trainer *trainer, const char *name)
{
    return trainer->api->tensor_size(trainer, name);
}

/* Sets *dimensions and returns that many sizes; NULL if the model has no such parameter. */
static inline const size_t *troupe_tensor_shape(troupe_trainer *trainer, const char *name, size_t *dimensions)
{
    return trainer->api->tensor_shape(trainer, name, dimensions);
}

/* Whether it takes no gradient, as a PyTorch parameter without requires_grad. */
static inline bool troupe_tensor_is_frozen(troupe_trainer *trainer, const char *name)
{
    return trainer->api->tensor_is_frozen(trainer, name);
}

/* Copies a whole parameter to host memory. `count` is its troupe_tensor_size.
 *
 * One worker may call it alone, as it may troupe_save_weights. At ZeRO stage 3 the others then send their
 * parts, so it fails if one is lost, as a collective does. If the callback saves state, that worker's is then
 * dropped: it gets another's, or if all were reading the job rolls back. And at that stage on_log,
 * on_save_checkpoint and the hooks of a job that has failed cannot call either. */
static inline troupe_status troupe_read_parameter(troupe_trainer *trainer, const char *name, float *values,
                                                  size_t count)
{
    return trainer->api->read_parameter(trainer, name, values, count);
}

/* Replaces a whole parameter from host memory, with its mirrors and its master weights. Every worker must
 * write the same values in the same hook, or the job fails.
 *
 * troupe_read_parameter and troupe_save_weights see the values at once. The model has them before its next
 * pass or update, and until then troupe may keep a copy. With a 16-bit precision, an element that is
 * written as it was read keeps its master weight. */
static inline troupe_status troupe_write_parameter(troupe_trainer *trainer, const char *name,
                                                   const float *values, size_t count)
{
    return trainer->api->write_parameter(trainer, name, values, count);
}

/* On the device. Nothing here is copied. */

/* False on the CPU. On a GPU it sets *stream to the cudaStream_t on which to use device memory. */
static inline bool troupe_gpu_stream(troupe_trainer *trainer, void **stream)
{
    return trainer->api->gpu_stream(trainer, stream);
}

/* A whole parameter, as the passes see it. So it may not show a write that they have yet to get. Not at ZeRO
 * stage 3. */
static inline troupe_slice troupe_parameter_slice(troupe_trainer *trainer, const char *name)
{
    return trainer->api->parameter_slice(trainer, name);
}

/* What this worker has of the step's gradient, summed over the workers. At ZeRO stage 0 that is all of it.
 * Otherwise it may be a part or nothing. Every element is on at least one worker. */
static inline troupe_slice troupe_gradient_slice(troupe_trainer *trainer, const char *name)
{
    return trainer->api->gradient_slice(trainer, name);
}

/* to += weight * (from - to), as torch.lerp, for from.count floats of device memory. */
static inline void troupe_lerp(troupe_trainer *trainer, float *to, troupe_slice from, float weight)
{
    trainer->api->lerp(trainer, to, from, weight);
}

/* Requests. One worker's call is enough, and all workers then act on it. */

/* Makes one `metric` event: the mean over the workers that log `name` here. A name is 1 to 4,096
 * bytes of UTF-8. */
static inline void troupe_log(troupe_trainer *trainer, const char *name, double value)
{
    trainer->api->log(trainer, name, value);
}

/* Stops training after the step under way, if there is one. The job succeeds. */
static inline void troupe_request_stop(troupe_trainer *trainer)
{
    trainer->api->request_stop(trainer);
}

/* Asks for a checkpoint of the step under way, or else of the last one taken. A native job takes none once
 * on_train_end or on_fit_end has changed the weights, since they are then no step's. */
static inline void troupe_request_checkpoint(troupe_trainer *trainer)
{
    trainer->api->request_checkpoint(trainer);
}

/* Replaces optimizer.lr from the next update on, and in a job that resumes. The schedule's factor still
 * applies. Workers that set different rates at once fail the job. */
static inline void troupe_set_learning_rate(troupe_trainer *trainer, double rate)
{
    trainer->api->set_learning_rate(trainer, rate);
}

/* Collectives, on host memory. Every worker must make the same calls in the same hook. Otherwise the job
 * fails, and names two ranks and what each was doing. If a call fails, return from the hook. */

/* In place. Every worker gets the same bits. */
static inline troupe_status troupe_all_reduce(troupe_trainer *trainer, double *values, size_t count,
                                              troupe_reduction reduction)
{
    return trainer->api->all_reduce(trainer, values, count, reduction);
}

static inline troupe_status troupe_broadcast(troupe_trainer *trainer, void *bytes, size_t size, int root)
{
    return trainer->api->broadcast(trainer, bytes, size, root);
}

static inline troupe_status troupe_barrier(troupe_trainer *trainer)
{
    return trainer->api->barrier(trainer);
}

/* Like troupe_read_parameter, for the step's gradient before clipping. It is a collective, because each
 * worker may hold only part of the gradient. */
static inline troupe_status troupe_read_gradient(troupe_trainer *trainer, const char *name, float *values,
                                                 size_t count)
{
    return trainer->api->read_gradient(trainer, name, values, count);
}

/* The L2 norm of that gradient, or with no `name` of the whole model's. No gradient leaves its device. A
 * hook's first call takes every tensor's norm, so further calls cost nothing. */
static inline troupe_status troupe_gradient_norm(troupe_trainer *trainer, const char *name, double *norm)
{
    return trainer->api->gradient_norm(trainer, name, norm);
}

/* Tensor state: a float for each weight, which troupe keeps as it does the optimizer's state. It lies on the
 * device, is partitioned and mirrored, and is in checkpoints. Frozen parameters have none. */

/* In the hook `create`, up to 16 times. `name` is letters, digits and _, and finds the state again in a
 * checkpoint. */
static inline troupe_tensor_state troupe_declare_tensor_state(troupe_options *options, const char *name,
                                                              troupe_state_start start)
{
    return options->api->tensor_state(options, name, (int)start);
}

/* In on_after_optimizer_step: the parts that this worker holds, with their new weights, until the hook
 * returns. A mirror makes the same update as the owner. So an element's new state may depend only on its own
 * weight and states, and on what is the same on every worker. All states have the same parts. */
static inline const troupe_state_part *troupe_state_parts(troupe_trainer *trainer, troupe_tensor_state state,
                                                          size_t *count)
{
    return trainer->api->state_parts(trainer, state, count);
}

/* Exchanges the weights with the state, so a second call puts back every bit. Every worker makes the call, as
 * for troupe_write_parameter. Read the parameters in a later hook than this one. If several states are
 * swapped in between two updates, the model has the latest, and they may be swapped back in any order. */
static inline troupe_status troupe_swap_tensor_state(troupe_trainer *trainer, troupe_tensor_state state)
{
    return trainer->api->swap_tensor_state(trainer, state);
}

/* A collective: like troupe_read_parameter, for that parameter's state. */
static inline troupe_status troupe_read_tensor_state(troupe_trainer *trainer, troupe_tensor_state state,
                                                     const char *name, float *values, size_t count)
{
    return trainer->api->read_tensor_state(trainer, state, name, values, count);
}

/* A collective: like troupe_save_weights, with the state in place of the weights. */
static inline troupe_status troupe_save_tensor_state(troupe_trainer *trainer, troupe_tensor_state state,
                                                     const char *file)
{
    return trainer->api->save_tensor_state(trainer, state, file);
}

/* State and files. All workers' files go to the job's one results folder, so let only one worker write each.
 * A name is a relative path, and cannot be one of troupe's own files or folders. A file that cannot be
 * written fails the job. */

/* Adds to this callback's state in the checkpoint. Only rank 0's is kept. It may be of any size: past 4 MiB
 * it goes straight to a file on the node's disk, which on_load_checkpoint gets mapped. */
static inline void troupe_save_state(troupe_trainer *trainer, const void *bytes, size_t size)
{
    trainer->api->save_state(trainer, bytes, size);
}

/* Replaces the file atomically. */
static inline void troupe_write_file(troupe_trainer *trainer, const char *name, const void *bytes,
                                     size_t size)
{
    trainer->api->write_file(trainer, name, bytes, size);
}

static inline void troupe_append_file(troupe_trainer *trainer, const char *name, const void *bytes,
                                      size_t size)
{
    trainer->api->append_file(trainer, name, bytes, size);
}

/* Replaces the file with the weights as they are now, in the format of model.safetensors. It returns
 * once the scheduler has them. Later checkpoints keep the file, so a job that resumes has it too. */
static inline void troupe_save_weights(troupe_trainer *trainer, const char *name)
{
    trainer->api->save_weights(trainer, name);
}

#endif
