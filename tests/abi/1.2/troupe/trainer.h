/* What a callback's hooks can call. Include <troupe/callback.h> rather than this.
 *
 * A misused call does nothing, and fails the job with a message when the hook returns. */
#ifndef TROUPE_TRAINER_H
#define TROUPE_TRAINER_H

#include "plugin.h"

typedef struct troupe_trainer troupe_trainer;

typedef enum { TROUPE_SUM = 1, TROUPE_MEAN, TROUPE_MIN, TROUPE_MAX } troupe_reduction;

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

/* Copies a whole parameter to host memory. `count` is its troupe_tensor_size. */
static inline troupe_status troupe_read_parameter(troupe_trainer *trainer, const char *name, float *values,
                                                  size_t count)
{
    return trainer->api->read_parameter(trainer, name, values, count);
}

/* Requests. One worker's call is enough, and all workers then act on it. */

/* Makes one `metric` event: the mean over the workers that log `name` here. A name is 1 to 63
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

/* Asks for a checkpoint of the step under way, or else of the last one taken. */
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

/* State and files. All workers' files go to the job's one results folder, so let only one worker write each.
 * A name is a relative path, and cannot be one of troupe's own files or folders. A file that cannot be
 * written fails the job. */

/* Adds to this callback's state in the checkpoint, up to 64 MiB unless the loop is a troupe.Loop. Only rank
 * 0's is kept. */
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
