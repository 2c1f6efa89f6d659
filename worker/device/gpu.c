#include "worker/device/gpu.h"

#include "base/file.h"
#include "base/scalar.h"
#include "base/version.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static enum status load(const char *path, const struct gpu_module **out, struct error *err)
{
    if (access(path, F_OK) != 0)
        return error_set(err, STATUS_INVALID,
                         "this build has no CUDA module (%s); install the wheel from `./dev wheel`, or build "
                         "troupe where the CUDA toolkit and NCCL are installed",
                         path);

    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_set(err, STATUS_INVALID,
                         "the CUDA module needs cuBLAS and NCCL, and cannot be loaded: %s", dlerror());

    const struct gpu_module *module = dlsym(library, "troupe_gpu_module");
    if (!module || strcmp(module->release, TROUPE_VERSION) != 0)
        return error_set(err, STATUS_INVALID, "%s is not the CUDA module of troupe %s", path, TROUPE_VERSION);
    *out = module;
    return STATUS_OK;
}

/* Whether the PyTorch that is beside our package, or in this process, is one for CUDA 12. A toolkit on the
 * system could serve the other module, but that one might need a newer driver, and would bring a second
 * cuBLAS. */
static bool has_pytorch_for_cuda_12(void)
{
    if (dlopen("libcublas.so.13", RTLD_LAZY | RTLD_NOLOAD))
        return false;

    char *beside = path_installed("../../nvidia/cublas/lib/libcublas.so.12");
    bool has = dlopen("libcublas.so.12", RTLD_LAZY | RTLD_NOLOAD) || path_exists(beside);
    free(beside);
    return has;
}

/* The wheel has a second module, since cuBLAS's name changes with CUDA's major version. */
static enum status load_installed(const struct gpu_module **out, struct error *err)
{
    char *usual = path_in_library("devices/cuda.so"), *older = path_in_library("devices/cuda12.so");
    bool prefers_older = path_exists(older) && has_pytorch_for_cuda_12();
    enum status status = load(prefers_older ? older : usual, out, err);
    if (status != STATUS_OK && load(prefers_older ? usual : older, out, &(struct error){0}) == STATUS_OK)
        status = STATUS_OK;
    free(older);
    free(usual);
    return status;
}

enum status gpu_module_load(const struct gpu_module **out, struct error *err)
{
    if (!setting("TROUPE_CUDA_MODULE"))
        return load_installed(out, err);

    char *path = path_absolute(setting("TROUPE_CUDA_MODULE"));
    enum status status = load(path, out, err);
    free(path);
    return status;
}

bool gpus_might_exist(void)
{
    if (getenv("CUDA_VISIBLE_DEVICES") && !setting("CUDA_VISIBLE_DEVICES"))
        return false;
    return setting("TROUPE_CUDA_MODULE") || dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
}

/* CUDA has already checked the entries: it sees those before the first bad one, in their order, whether they
 * are indices or UUIDs. The exception is MIG instances, of which it may show a process fewer than are
 * listed. */
static void name_entries(struct gpus *gpus, const char *visible)
{
    for (size_t i = 0; i < MAX_GPUS; i++) {
        visible += strspn(visible, " ");
        if (i == gpus->count && strncmp(visible, "MIG-", 4) == 0 &&
            strncmp(gpus->items[i - 1].entry, "MIG-", 4) == 0)
            gpus->items[gpus->count++] = gpus->items[i - 1];
        if (i == gpus->count)
            return;

        struct gpu *gpu = &gpus->items[i];
        if (*visible)
            snprintf(gpu->entry, sizeof gpu->entry, "%.*s", (int)strcspn(visible, ", "), visible);
        else
            snprintf(gpu->entry, sizeof gpu->entry, "%zu", i);
        visible += strcspn(visible, ",");
        visible += *visible == ',';
    }
}

static enum status share(struct gpus *gpus, const char *sharing, struct error *err)
{
    int64_t times;
    if (!scalar_integer(sharing, 1, MAX_GPUS / (int64_t)gpus->count, &times, err))
        return error_wrap(err, STATUS_INVALID, "TROUPE_GPU_SHARING");

    for (size_t i = gpus->count; i < gpus->count * (size_t)times; i++)
        gpus->items[i] = gpus->items[i % gpus->count];
    gpus->count *= (size_t)times;
    gpus->are_shared = times > 1;
    return STATUS_OK;
}

enum status gpus_discover(struct gpus *out, struct error *err)
{
    const struct gpu_module *module;
    *out = (struct gpus){0};
    enum status status = gpu_module_load(&module, err);
    if (status == STATUS_OK)
        status = module->enumerate(out, err);
    if (status != STATUS_OK)
        return status;

    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (out->count == 0 && visible)
        return error_set(err, STATUS_INVALID, "no GPU is visible, with CUDA_VISIBLE_DEVICES=%s",
                         format_quoted(visible).string);
    if (out->count == 0)
        return error_set(err, STATUS_INVALID, "this machine has an NVIDIA driver, but no GPU");

    name_entries(out, visible ? visible : "");
    return setting("TROUPE_GPU_SHARING") ? share(out, setting("TROUPE_GPU_SHARING"), err) : STATUS_OK;
}
