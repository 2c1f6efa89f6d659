/* A guest is another program that runs the executor in its own process, and brings the model, the data and
 * callbacks: the Python package, whose _executor/abi.py mirrors this file. The two are released together.
 *
 * Its model and callbacks are ordinary plugins. But it reads its samples itself, keeps its parameters in fp32
 * whatever the precision, and may change the optimizer's settings at each step. Training thread only. */
#pragma once

#include "base/error.h"
#include "worker/optim/optimizer.h"

#include <troupe/model.h>

#define GUEST_EXPORT __attribute__((visibility("default")))

/* What it brings, which lasts as long as the process. All zero for a job without a guest. */
struct cargo {
    const troupe_plugin *model, *callbacks;
    size_t callback_count;

    const size_t *lanes; /* the samples of each; with none in any, the job only validates */
    size_t lane_count, val_samples;

    const float *const *weights; /* by tensor: the first ones, in host memory */
    const size_t *groups;        /* by tensor */
    size_t group_count;          /* 0 leaves the optimizer to the job's keys */
};

/* A tensor that is saved beside the parameters. It lasts until they are next listed. */
struct extra {
    const char *name, *dtype; /* as safetensors spells it */
    const size_t *shape;
    size_t rank;
    const void *data;
    size_t bytes;
};

struct guest {
    size_t size; /* of this, a cargo and a scene together */
    troupe_status (*open)(troupe_call *call, const char *bundle, bool is_on_gpu, int threads,
                          struct cargo *out);
    troupe_status (*tune)(troupe_call *call, struct param_group *groups);
    troupe_status (*list_extras)(troupe_call *call, const struct extra **out, size_t *count);
};

/* Where training stands, in any hook but create, declare and destroy. */
struct scene {
    uint64_t generation;
    size_t rank, world_size;
    int64_t step, epoch; /* the steps taken */
    size_t batch;        /* that was last assigned */
    void *stream;
    float *parameters; /* in device memory; it moves with each generation */
    bool is_catching_up;
};

/* One pass. */
struct stint_view {
    bool is_training;
    size_t position, count; /* in the epoch, which does not depend on the worker */
    int64_t *samples;       /* numbered through all lanes */
    double weight;          /* of each one's loss */
    struct score *score;
};

/* What a guest calls. */

/* cli/host.c. `argv` has the path of the troupe command, then the operands of `troupe _actor`. Returns the
 * exit status. */
GUEST_EXPORT int troupe_guest_serve(const struct guest *guest, int argc, char **argv);

/* As troupe_fail, which takes a va_list. */
GUEST_EXPORT void troupe_guest_fail(troupe_call *call, const char *message);

/* worker/python/scene.c. */
GUEST_EXPORT void troupe_guest_look(struct scene *out);
GUEST_EXPORT size_t troupe_guest_offset(size_t tensor); /* in the parameters */

/* With no `pass`, in a batch's start hook, the first pass to come. `out` starts zeroed, and is reused. */
GUEST_EXPORT void troupe_guest_stint(troupe_pass *pass, struct stint_view *out);

/* The name of a metric, and its latest value; NULL past the last. */
GUEST_EXPORT const char *troupe_guest_figure(size_t index, double *value);

/* What the executor calls. */

/* Borrows `guest` for good. */
enum status guest_admit(const struct guest *guest, struct error *err);

enum status guest_open(const JobSpec *job, struct cargo *out, struct error *err);
enum status guest_get_param_groups(const struct cargo *cargo, struct param_group *groups, struct error *err);
enum status guest_list_extras(const struct extra **out, size_t *count, struct error *err);
