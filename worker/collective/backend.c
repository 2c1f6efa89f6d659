#include "worker/collective/backend.h"

#include "worker/device/gpu.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const struct backend *const backends[] = {&shm_backend, &gloo_backend, NULL};

enum status backend_find(const char *name, const struct backend **out, struct error *err)
{
    for (const struct backend *const *backend = backends; *backend; backend++) {
        *out = *backend;
        if (strcmp(name, (*backend)->name) == 0)
            return STATUS_OK;
    }

    const struct device_ops *gpu;
    const struct gpu_module *module;
    if (device_find("cuda", &gpu, err) != STATUS_OK || gpu_module_load(&module, err) != STATUS_OK)
        return error_set(err, STATUS_INVALID, "%s needs a GPU (available: auto, shm, gloo)", name);
    *out = module->backend;
    return STATUS_OK;
}

const char *backend_name(const struct backend *backend)
{
    return backend->name;
}

bool backend_shares_common(const struct backend *backend)
{
    return backend->allocate != NULL;
}

struct signature signature_of(const struct operation *operation)
{
    return (struct signature){operation->count, (int16_t)operation->kind, (int16_t)operation->type,
                              operation->root};
}

static struct phrase phrase_signature(struct signature signature)
{
    static const char *const kinds[] = {"a reduce-scatter", "an all-gather", "an all-reduce", "a broadcast"};
    const char *items = signature.type == ITEM_BYTE    ? "bytes"
                        : signature.type == ITEM_FLOAT ? "floats"
                                                       : "doubles";

    struct phrase phrase;
    int length = snprintf(phrase.string, sizeof phrase.string, "%s of %" PRIu64 " %s",
                          kinds[signature.kind & 3], signature.count, items);
    if (signature.kind == OPERATION_BROADCAST)
        snprintf(phrase.string + length, sizeof phrase.string - (size_t)length, " from rank %d",
                 signature.root);
    return phrase;
}

enum status signature_check(struct signature ours, int rank, struct signature theirs, int peer,
                            struct error *err)
{
    if (memcmp(&ours, &theirs, sizeof ours) == 0)
        return STATUS_OK;
    return error_set(err, STATUS_FAILED, "rank %d is in %s, but rank %d is in %s", rank,
                     phrase_signature(ours).string, peer, phrase_signature(theirs).string);
}

enum status parcel_check(const struct parcel *receive, int rank, size_t bytes_sent, struct error *err)
{
    if (receive->bytes == bytes_sent)
        return STATUS_OK;
    return error_set(err, STATUS_FAILED, "rank %d expects %zu bytes, but rank %d sends %zu", rank,
                     receive->bytes, receive->peer, bytes_sent);
}

void items_sum(const struct kernel_set *kernels, enum item_type type, void *out, const void *const *sources,
               size_t source_count, size_t count)
{
    assert(type != ITEM_BYTE || count == 0);
    if (type == ITEM_FLOAT) {
        kernels->sum(out, (const float *const *)sources, source_count, count);
        return;
    }

    for (size_t i = 0; i < count; i++) {
        double total = ((const double *)sources[0])[i];
        for (size_t source = 1; source < source_count; source++)
            total += ((const double *)sources[source])[i];
        ((double *)out)[i] = total;
    }
}
