#include "tests/fuzz/properties.h"

#include "base/memory.h"
#include "rpc/job/job.h"
#include "rpc/proto/message.h"
#include "worker/checkpoint/safetensors.h"
#include "worker/data/dataset.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Returns whether the text was accepted. */
static bool reprint(const char *bytes, size_t size, struct text *out)
{
    struct diagnostics diagnostics = {0};
    JobSpec *job = job_parse(&(struct job_text){"/jobs/job.yaml", bytes, .size = size}, &diagnostics);
    bool accepted = diagnostics.count == 0;
    assert(accepted ? job != NULL : strncmp(text_string(&diagnostics.lines), "/jobs/job.yaml:", 15) == 0);
    if (accepted)
        job_write(job, out);

    message_free(job);
    diagnostics_free(&diagnostics);
    return accepted;
}

bool job_holds(const unsigned char *bytes, size_t size)
{
    struct text first = {0}, second = {0};
    bool accepted = reprint((const char *)bytes, size, &first);
    if (accepted) {
        bool accepted_again = reprint(first.data, first.length, &second);
        assert(accepted_again && strcmp(text_string(&first), text_string(&second)) == 0);
    }
    text_free(&first);
    text_free(&second);
    return accepted;
}

bool array_holds(const unsigned char *bytes, size_t size)
{
    struct array array;
    struct error err = {""};
    if (array_parse((struct contents){.view = {bytes, size}}, (struct npz_choice){"", "x", "data", false},
                    &array, &err) != STATUS_OK) {
        assert(err.message[0]);
        return false;
    }

    bool has_data = array.rows > 0 && array.columns > 0;
    float *row = memory_new(has_data ? array.columns : 0, sizeof *row);
    for (size_t i = 0; has_data && i < array.rows; i++) {
        array_read_row(&array, i, row);
        float last = (float)array_at(&array, i, array.columns - 1);
        assert(last == row[array.columns - 1] || isnan(last));
    }
    assert(array_find_unusable_row(&array) <= array.rows);

    free(row);
    array_close(&array);
    return true;
}

bool safetensors_holds(const unsigned char *bytes, size_t size)
{
    struct safetensors file;
    struct error err = {""};
    if (safetensors_parse((struct mapping){bytes, size}, &file, &err) != STATUS_OK) {
        assert(err.message[0]);
        return false;
    }

    for (const struct stored_tensor *tensor = file.tensors; tensor < file.tensors + file.count; tensor++) {
        assert(tensor->data >= bytes && tensor->data + tensor->count * tensor->element.size <= bytes + size);
        assert(safetensors_find(&file, tensor->name) == tensor);
        assert(elements_find_unusable(tensor->element, tensor->data, tensor->count) <= tensor->count);
    }
    safetensors_close(&file);
    return true;
}

/* Reads the table for training, and then again as a later one, by the schema as it is stored. */
static bool read_table_twice(SourceSpec *spec, const struct sample_format *format,
                             struct diagnostics *diagnostics)
{
    struct schema schema = {0};
    float *inputs[2] = {NULL};
    size_t bytes = 0;
    for (size_t turn = 0; turn < 2 && diagnostics->count == 0; turn++) {
        struct dataset data;
        struct error err;
        dataset_open(&data, &spec, 1, 1, "data.train", &(NormalizeSpec){.std = 1},
                     &(struct source_request){format, .is_training = turn == 0, .diagnostics = diagnostics,
                                              .table = &(TableSpec)TABLE_SPEC__INIT, .schema = &schema});
        assert(turn == 0 || diagnostics->count == 0);
        if (diagnostics->count == 0) {
            struct range all = {0, data.samples};
            bytes = data.samples * (format->inputs + 1) * sizeof(float);
            inputs[turn] = memory_new(bytes, 1);
            enum status status = dataset_gather(&data, (struct order){.lane = all}, all, inputs[turn],
                                                inputs[turn] + data.samples * format->inputs, &err);
            assert(status == STATUS_OK && floats_are_finite(inputs[turn], data.samples * format->inputs));

            char *json = schema_to_json(&schema, false);
            schema_free(&schema);
            status = schema_from_json(&schema, (struct mapping){(unsigned char *)json, strlen(json)},
                                      format->outputs, &err);
            assert(status == STATUS_OK);
            free(json);
        }
        dataset_close(&data);
    }

    assert(!inputs[1] || (inputs[0] && memcmp(inputs[0], inputs[1], bytes) == 0));
    free(inputs[0]);
    free(inputs[1]);
    schema_free(&schema);
    return diagnostics->count == 0;
}

bool table_holds(const unsigned char *bytes, size_t size)
{
    int fd = memfd_create("table", MFD_CLOEXEC);
    enum status status = file_write(fd, "table", bytes, size, &(struct error){0});
    assert(status == STATUS_OK);

    SourceSpec spec = SOURCE_SPEC__INIT;
    spec.csv = string_format("/proc/self/fd/%d", fd);
    spec.label = "kind";
    struct diagnostics diagnostics = {0};
    bool accepted =
        read_table_twice(&spec, &(struct sample_format){TABLE_INPUTS, 8, .has_classes = true}, &diagnostics);

    diagnostics_free(&diagnostics);
    free(spec.csv);
    close(fd);
    return accepted;
}
