/* Everything that a job names, loaded and checked against the rest. The command does this before any
 * worker starts, and each worker does it again for itself. */
#pragma once

#include "worker/checkpoint/checkpoint.h"
#include "worker/data/batching.h"
#include "worker/device/device.h"
#include "worker/model/pretrained.h"
#include "worker/zero/partition.h"

/* A zeroed one is closed. */
struct workload {
    const JobSpec *job;
    const struct device_ops *device;
    struct model model;
    struct pretrained weights; /* closed without model.weights */
    struct dataset train, val;
    struct schema schema;
    struct mapped_files mapped_data;
    struct plugin *callbacks;
    size_t callback_count;
    struct extra_array *tensor_states; /* those of each callback in turn */
    size_t tensor_state_count;
};

/* Borrows `job`. Adds to `diagnostics`, and passes over the keys that are already reported. With `scan` it
 * also reads inputs and weights through, for values that are not finite. */
void workload_open(struct workload *workload, const JobSpec *job, bool scan, struct diagnostics *diagnostics);

/* The parts of workload_open, for using a trained model. The first starts the workload. */
void workload_open_model(struct workload *workload, const JobSpec *job, bool scan,
                         struct diagnostics *diagnostics);
void workload_recall_schema(struct workload *workload, bool will_train, struct diagnostics *diagnostics);
void workload_open_train(struct workload *workload, bool scan, struct diagnostics *diagnostics);
void workload_open_val(struct workload *workload, const char *key, bool scan,
                       struct diagnostics *diagnostics);

/* Whether training uses the device's fused kernels. If so, the second fails unless this build and this
 * machine have them. */
bool workload_is_fused(const struct workload *workload);
enum status workload_check_fusion(const struct workload *workload, struct error *err);

/* Both borrow from the workload. */
struct sharding workload_sharding(const struct workload *workload);
struct batching workload_batching(const struct workload *workload, size_t world_size);

/* Destroys the callbacks, and creates them anew. */
void workload_renew_callbacks(struct workload *workload, struct diagnostics *diagnostics);

void workload_close(struct workload *workload);
