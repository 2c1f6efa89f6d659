/* The bytes a second that the AdamW kernel moves, beside a device-to-device copy's. Prints one JSON line.
 * The argument is the number of parameters. */
#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/scalar.h"
#include "worker/device/device.h"

#include <math.h>
#include <stdio.h>

enum { ROUNDS = 5, REPEATS = 20 };

/* The best round's, counting bytes read and bytes written. */
static enum status measure(struct device *device, const struct update_span *span, bool copies, double *out,
                           struct error *err)
{
    struct update_rule rule = {UPDATE_ADAM, 1, INFINITY, 0, 0.1F, 0.999F, 0.001F, .eps = 1e-8F};
    double bytes = (double)(span->count * sizeof(float)) * (copies ? 2 : 7) * REPEATS;
    enum status status = STATUS_OK;
    *out = 0;
    for (int round = 0; status == STATUS_OK && round < ROUNDS; round++) {
        int64_t began = clock_nanoseconds();
        for (int i = 0; i < REPEATS; i++) {
            if (copies)
                device->ops->copy(device, span->parameters, span->gradient, span->count, false);
            else
                device->ops->update(device, &rule, span, 1);
        }
        status = device->ops->download(device, NULL, NULL, 0, err);
        *out = fmax(*out, bytes / (double)(clock_nanoseconds() - began));
    }
    return status;
}

/* Not zeros, for which division and square roots take another path. */
static enum status allocate_filled(struct device *device, size_t count, void **out, struct error *err)
{
    static float chunk[DEVICE_CHUNK_BYTES / sizeof(float)];
    for (size_t i = 0; i < COUNT_OF(chunk); i++)
        chunk[i] = 0.001F * (float)(1 + i % 997);

    enum status status = device->ops->allocate(device, count * sizeof(float), out, err);
    for (size_t at = 0; status == STATUS_OK && at < count; at += COUNT_OF(chunk))
        device_upload(device, (float *)*out + at, chunk,
                      size_min(COUNT_OF(chunk), count - at) * sizeof(float));
    return status;
}

static enum status run(struct device *device, size_t count, struct error *err)
{
    void *arrays[4] = {0};
    enum status status = device->ops->reserve(device, 0, err);
    for (int i = 0; status == STATUS_OK && i < 4; i++)
        status = allocate_filled(device, count, &arrays[i], err);

    struct update_span span = {arrays[0], arrays[1], arrays[2], arrays[3],         count,
                               1e-3F,     1,         0,         .shrink = 0.99999F};
    double copy = 0, update = 0;
    if (status == STATUS_OK)
        status = measure(device, &span, true, &copy, err);
    if (status == STATUS_OK)
        status = measure(device, &span, false, &update, err);
    if (status == STATUS_OK)
        printf("{\"copy_gb_per_s\": %g, \"update_gb_per_s\": %g}\n", copy, update);
    return status;
}

int main(int argc, char **argv)
{
    struct error err = {"usage: bench_update PARAMETERS"};
    int64_t count = 0;
    const struct device_ops *ops;
    struct device *device = NULL;
    bool good =
        argc == 2 && scalar_integer(argv[1], 1, INT32_MAX, &count, &err) &&
        device_find("cuda", &ops, &err) == STATUS_OK &&
        ops->open(&(struct device_settings){1, 1, .precision = TROUPE_FLOAT32}, &device, &err) == STATUS_OK &&
        run(device, (size_t)count, &err) == STATUS_OK;
    if (device)
        device->ops->close(device);
    if (!good)
        fprintf(stderr, "%s\n", err.message);
    return !good;
}
