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

void signature_make(struct signature *signature, const struct operation *operation)
{
    *signature = (struct signature){operation->count, operation->occasion, (int16_t)operation->kind,
                                    (int16_t)operation->type, .root = operation->root};
    if (operation->purpose)
        memcpy(signature->purpose, operation->purpose,
               strnlen(operation->purpose, sizeof signature->purpose - 1));
}

static void describe(const struct signature *signature, int rank, struct text *out)
{
    static const char *const kinds[] = {"a reduce-scatter", "an all-gather", "an all-reduce", "a broadcast"};
    const char *items = signature->type == ITEM_BYTE    ? "bytes"
                        : signature->type == ITEM_HALF  ? "16-bit floats"
                        : signature->type == ITEM_FLOAT ? "floats"
                                                        : "doubles";

    text_printf(out, "rank %d is in %s", rank, signature->purpose);
    if (signature->type == 0) /* a fence */
        return;
    text_printf(out, "%s%s of %" PRIu64 " %s", *signature->purpose ? " (" : "", kinds[signature->kind & 3],
                signature->count, items);
    if (signature->kind == OPERATION_BROADCAST)
        text_printf(out, " from rank %d", signature->root);
    text_printf(out, "%s", *signature->purpose ? ")" : "");
}

/* Either rank may report first, so both say the same. */
enum status signature_check(const struct signature *ours, int rank, const struct signature *theirs, int peer,
                            struct error *err)
{
    if (memcmp(ours, theirs, sizeof *ours) == 0)
        return STATUS_OK;
    if (peer < rank)
        return signature_check(theirs, peer, ours, rank, err);

    struct text both = {0};
    describe(ours, rank, &both);
    text_printf(&both, ", but ");
    describe(theirs, peer, &both);
    if (ours->occasion != theirs->occasion && strcmp(ours->purpose, theirs->purpose) == 0)
        text_printf(&both, ", in %s call", theirs->occasion > ours->occasion ? "a later" : "an earlier");
    error_format(err, "the workers disagree about a collective: %s", both.data);
    text_free(&both);
    return STATUS_UNANIMOUS;
}

enum status p2p_op_check(const struct p2p_op *receive, int rank, size_t bytes_sent, struct error *err)
{
    if (receive->bytes == bytes_sent)
        return STATUS_OK;
    return error_set(err, STATUS_FAILED, "rank %d expects %zu bytes, but rank %d sends %zu", rank,
                     receive->bytes, receive->peer, bytes_sent);
}

static void sum_halves(const struct kernel_set *kernels, uint32_t type, uint16_t *out,
                       const void *const *sources, size_t source_count, size_t count)
{
    enum { BLOCK = 1024 };
    for (size_t at = 0; at < count; at += BLOCK) {
        float total[BLOCK], more[BLOCK];
        size_t length = size_min(BLOCK, count - at);
        for (size_t source = 0; source < source_count; source++) {
            kernels->widen(source ? more : total, (const uint16_t *)sources[source] + at, length, type);
            if (source > 0)
                kernels->add(total, more, length);
        }
        kernels->narrow(out + at, total, length, type);
    }
}

void items_sum(const struct kernel_set *kernels, const struct operation *operation, void *out,
               const void *const *sources, size_t source_count, size_t count)
{
    assert(operation->type != ITEM_BYTE || count == 0);
    if (operation->type == ITEM_HALF) {
        sum_halves(kernels, operation->half_type, out, sources, source_count, count);
        return;
    }
    if (operation->type == ITEM_FLOAT) {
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
