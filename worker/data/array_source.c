/* A source of samples from two arrays: the inputs `x`, and the targets `y`. */
#include "base/memory.h"
#include "rpc/job/job.h"
#include "worker/data/format/array.h"
#include "worker/data/source.h"

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

/* A larger file is not scanned for bad values before training. */
#define MAX_SCANNED_BYTES ((size_t)1 << 30)

struct array_source {
    struct source source;
    struct array x, y;
    const SourceSpec *spec;
    bool has_classes;
};

static enum status refuse_sample(size_t index, struct error *err)
{
    return error_set(err, STATUS_INVALID, "sample %zu holds NaN or an infinite value", index);
}

/* A ReLU turns NaN into 0, so the loss would not always show it. */
static enum status read_finite(const struct array *array, const char *path, size_t index, float *out,
                               struct error *err)
{
    array_read_row(array, index, out);
    if (array->header.element.kind != ELEMENT_FLOAT || floats_are_finite(out, array->columns))
        return STATUS_OK;
    enum status status = refuse_sample(index, err);
    return error_wrap(err, status, "%s", path);
}

static enum status read_sample(const struct source *source, size_t index, void *inputs, void *target,
                               struct error *err)
{
    const struct array_source *arrays = (const struct array_source *)source;
    enum status status = read_finite(&arrays->x, arrays->spec->x, index, inputs, err);
    if (arrays->has_classes)
        *(int32_t *)target = arrays->y.data ? (int32_t)array_at(&arrays->y, index, 0) : 0;
    else if (arrays->y.data && status == STATUS_OK)
        status = read_finite(&arrays->y, arrays->spec->y, index, target, err);
    return status;
}

static void prefetch_sample(const struct source *source, size_t index)
{
    const struct array_source *arrays = (const struct array_source *)source;
    array_prefetch_row(&arrays->x, index);
    array_prefetch_row(&arrays->y, index);
}

static uint64_t digest_arrays(const struct source *source, enum digest_part part)
{
    const struct array_source *arrays = (const struct array_source *)source;
    return array_digest(&arrays->y, part, array_digest(&arrays->x, part, 0));
}

static void close_arrays(struct source *source)
{
    struct array_source *arrays = (struct array_source *)source;
    array_close(&arrays->x);
    array_close(&arrays->y);
    free(arrays);
}

static struct short_string shape_of(const struct array *array)
{
    return format_shape(array->header.shape, array->header.rank);
}

static enum status check_values(const struct array *array, size_t wanted, const char *what, bool scan,
                                struct error *err)
{
    if (array->columns != wanted)
        return error_set(err, STATUS_INVALID,
                         "its shape %s gives %zu values a sample, but the model has %zu %s",
                         shape_of(array).string, array->columns, wanted, what);

    size_t row =
        scan && array->header.file_size <= MAX_SCANNED_BYTES ? array_find_unusable_row(array) : array->rows;
    return row < array->rows ? refuse_sample(row, err) : STATUS_OK;
}

static enum status check_labels(const struct array *array, size_t classes, struct error *err)
{
    if (array->columns != 1)
        return error_set(err, STATUS_INVALID,
                         "its shape %s gives %zu values a sample, but the loss takes one class number",
                         shape_of(array).string, array->columns);

    for (size_t row = 0; row < array->rows; row++) {
        double label = array_at(array, row, 0);
        if (!(label >= 0 && label < (double)classes) || label != floor(label))
            return error_set(
                err, STATUS_INVALID,
                "sample %zu has the label %s, out of range: the model's %zu classes are the whole "
                "numbers 0 to %zu",
                row, format_number(label).string, classes, classes - 1);
    }
    return STATUS_OK;
}

static enum status check_fit(const struct array *array, bool is_target, const struct source_request *request,
                             struct error *err)
{
    const struct sample_format *format = request->format;
    if (!is_target)
        return check_values(array, format->inputs, "inputs", request->scan, err);
    if (format->has_classes)
        return check_labels(array, format->outputs, err);
    return check_values(array, format->outputs, "outputs", request->scan, err);
}

static bool open_part(struct array *array, const SourceSpec *spec, const char *key, bool is_target,
                      const struct source_request *request)
{
    const char *path = is_target ? spec->y : spec->x;
    struct npz_choice choice = {.name = is_target ? spec->y_array : spec->x_array,
                                .role = is_target ? "y" : "x",
                                .source_key = key,
                                .is_shared = paths_are_same_file(spec->x, spec->y)};
    struct error err;
    enum status status = array_open(path, choice, array, &err);
    if (status == STATUS_OK && request->format && check_fit(array, is_target, request, &err) != STATUS_OK)
        status = error_wrap(&err, STATUS_INVALID, "%s", path);

    if (status != STATUS_OK)
        job_source_report(request->diagnostics, key, choice.role, &err);
    else if (!array->contents.is_copy)
        mapped_files_add(request->mapped, path);
    return status == STATUS_OK;
}

struct source *source_open_arrays(const SourceSpec *spec, const char *key,
                                  const struct source_request *request)
{
    struct array_source *arrays = memory_new(1, sizeof *arrays);
    bool good = open_part(&arrays->x, spec, key, false, request);
    good &= !*spec->y || open_part(&arrays->y, spec, key, true, request);
    if (good && *spec->y && arrays->x.rows != arrays->y.rows) {
        diagnostics_add(request->diagnostics, key, "%s has %zu samples, but %s has %zu", spec->x,
                        arrays->x.rows, spec->y, arrays->y.rows);
        good = false;
    }
    if (!good) {
        close_arrays(&arrays->source);
        return NULL;
    }

    arrays->source =
        (struct source){arrays->x.rows, read_sample, prefetch_sample, digest_arrays, close_arrays};
    arrays->spec = spec;
    arrays->has_classes = request->format && request->format->has_classes;
    return &arrays->source;
}
