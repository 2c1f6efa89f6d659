/* Finds a back end by name. */
#include "worker/collective/backend.h"

#include "worker/device/gpu.h"

#include <string.h>

const struct backend *const backends[] = {&shm_backend, &gloo_backend, NULL};

const struct backend *backend_find(const char *name)
{
    const struct backend *const *backend = backends;
    while (*backend && strcmp(name, (*backend)->name) != 0)
        backend++;
    return *backend;
}

enum status device_backend_find(const char *name, const struct device_backend **out, struct error *err)
{
    const struct device_ops *gpu;
    const struct gpu_module *module;
    *out = NULL;
    if (backend_find(name))
        return STATUS_OK;
    if (device_find("cuda", &gpu, err) != STATUS_OK || gpu_module_load(&module, err) != STATUS_OK)
        return error_set(err, STATUS_INVALID, "%s needs a GPU (available: auto, shm, gloo)", name);
    *out = module->backend;
    return STATUS_OK;
}

const char *backend_name(const struct backend *backend)
{
    return backend->name;
}

bool backend_shares_replicated(const struct backend *backend)
{
    return backend->allocate != NULL;
}
