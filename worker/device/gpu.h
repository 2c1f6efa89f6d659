/* This machine's GPUs, and the module that drives them. The module is loaded only when it is wanted, so
 * one build runs with or without CUDA. */
#pragma once

#include "base/error.h"
#include "worker/device/device.h"

enum { MAX_GPUS = 64 };

struct gpu {
    char entry[96]; /* what names it alone in CUDA_VISIBLE_DEVICES */
    char name[96];
    size_t memory;
};

struct gpus {
    struct gpu items[MAX_GPUS];
    size_t count;
    bool are_shared; /* see gpus_discover */
};

/* What the module exports, as `troupe_gpu_module`. */
struct gpu_module {
    const char *release; /* the module works only with this release of troupe */
    const struct device_ops *device;
    const struct device_backend *backend;

    /* Sets the count, names and memory of the GPUs that CUDA can see. Without a usable driver it fails, and
     * says what to do. */
    enum status (*enumerate)(struct gpus *out, struct error *err);
};

/* From ../lib/troupe/devices, or from TROUPE_CUDA_MODULE. It stays loaded. Main thread only. */
enum status gpu_module_load(const struct gpu_module **out, struct error *err);

/* False if there is certainly no GPU, which is far quicker to learn than loading the module. */
bool gpus_might_exist(void);

/* The GPUs that CUDA_VISIBLE_DEVICES leaves visible, in its order. Having none is a failure, with the reason.
 * For tests, TROUPE_GPU_SHARING=N lists each N times. */
enum status gpus_discover(struct gpus *out, struct error *err);
